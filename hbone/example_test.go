package hbone_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"

	"github.com/ambientd/ambientd/hbone"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
)

func Example() {
	ca := certificates.NewRoot("root")
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := &hbone.Server{
		TLS: ca.Config("spiffe://cluster.local/ns/shop/sa/db"),
		Handler: func(r *hbone.Request) {
			stream, err := r.Accept(nil)
			if err != nil {
				return
			}
			defer stream.Close()
			question, _ := io.ReadAll(stream)
			fmt.Fprintf(stream, "%s asked %s for %s", r.TLS.PeerCertificates[0].URIs[0], r.Authority, question)
		},
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() { _ = server.Serve(ctx, listener) }()

	dialer := &hbone.Dialer{TLS: ca.Config("spiffe://cluster.local/ns/shop/sa/web")}
	defer dialer.Close()
	stream, err := dialer.Dial(ctx, listener.Addr().String(), "db.shop:5432", nil)
	if err != nil {
		log.Fatal(err)
	}
	defer stream.Close()
	fmt.Fprint(stream, "the stock")
	_ = stream.CloseWrite()
	answer, _ := io.ReadAll(stream)
	fmt.Println(string(answer))
	// Output: spiffe://cluster.local/ns/shop/sa/web asked db.shop:5432 for the stock
}
