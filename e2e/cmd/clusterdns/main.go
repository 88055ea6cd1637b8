// Command clusterdns is the lab's cluster DNS. It answers A and AAAA queries for
// Services from the API server, and from its last answers while that is away.
package main

import (
	"crypto/tls"
	"crypto/x509"
	"flag"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/miekg/dns"
)

func main() {
	listen := flag.String("listen", "", "the address to serve on, over UDP and TCP")
	server := flag.String("server", "", "the API server's URL")
	caFile := flag.String("ca", "", "the API server's root certificate")
	certFile := flag.String("cert", "", "the client certificate")
	keyFile := flag.String("key", "", "its key")
	flag.Parse()
	if *listen == "" || *server == "" {
		log.Fatal("-listen and -server are required")
	}
	cert, err := tls.LoadX509KeyPair(*certFile, *keyFile)
	if err != nil {
		log.Fatal(err)
	}
	ca, err := os.ReadFile(*caFile)
	if err != nil {
		log.Fatal(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	z := &zone{server: *server, client: &http.Client{
		Timeout:   2 * time.Second,
		Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{cert}}},
	}}
	go func() { log.Fatal(dns.ListenAndServe(*listen, "tcp", z)) }()
	log.Fatal(dns.ListenAndServe(*listen, "udp", z))
}
