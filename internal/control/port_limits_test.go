package control

import (
	"bytes"
	"crypto/tls"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/ambientd/ambientd/internal/mesh/caapi"
	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestARequestIsReadOnlyOnceItsCallerIsKnown(t *testing.T) {
	t.Parallel()
	c := start(t, options(t, t.TempDir()))
	good := c.conn(dbVM, time.Hour)
	roots := pki.Pool(expect.Must(pki.ParseCertificates([]byte(good.RootCA))))
	conn := expect.Must(grpc.NewClient(c.address, grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{RootCAs: roots, ServerName: "localhost"}))))
	defer conn.Close()
	// A request's first field is text, so decoding this one fails.
	undecodable := wrapperspb.Bytes(bytes.Repeat([]byte{0xff}, 1<<20))
	call := func(token string) error {
		ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+token)
		return conn.Invoke(ctx, caapi.IstioCertificateService_CreateCertificate_FullMethodName, undecodable, &caapi.IstioCertificateResponse{})
	}
	if err := call("wrong"); status.Code(err) != codes.Unauthenticated {
		t.Errorf("an unknown caller got %v", err)
	}
	expect.Error(t, call(good.Token), "unmarshal")
	expect.Error(t, call(strings.Repeat("x", 100<<10)), "header list size")
}
