package kubeca

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"net/url"
	"testing"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestForwardedRequestHasNoOtherKindOfName(t *testing.T) {
	const id = "spiffe://td/ns/shop/sa/web"
	uri := asn1.RawValue{Class: asn1.ClassContextSpecific, Tag: 6, Bytes: []byte(id)}
	directoryName := asn1.RawValue{
		Class: asn1.ClassContextSpecific, Tag: 4, IsCompound: true,
		Bytes: expect.Must(asn1.Marshal(pkix.Name{CommonName: "another"}.ToRDNSequence())),
	}
	for want, names := range map[string][]asn1.RawValue{"": {uri}, "must name exactly": {uri, directoryName}} {
		_, text, err := pki.NewRequest(&x509.CertificateRequest{
			ExtraExtensions: []pkix.Extension{{Id: asn1.ObjectIdentifier{2, 5, 29, 17}, Value: expect.Must(asn1.Marshal(names))}},
		})
		expect.NoError(t, err)
		expect.Error(t, checkNames(ca.Request{CSR: expect.Must(ca.ParseCSR(text)), URIs: []*url.URL{expect.Must(url.Parse(id))}}), want)
	}
}
