package main

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
)

// serve turns ready only after it has called each of the peers. The first call
// is the first thing that the pod does, to show any gap before capture.
func serve(peers []string) error {
	go func() { awaitSignal(); os.Exit(0) }()
	for _, peer := range peers {
		reach(peer)
	}
	name, err := os.Hostname()
	if err != nil {
		return err
	}
	l, err := net.Listen("tcp", ":8080")
	if err != nil {
		return err
	}
	go func() {
		log.Fatal(http.ListenAndServe(":8081", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprintln(w, name)
		})))
	}()
	for {
		conn, err := l.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			fmt.Fprintln(conn, name, conn.RemoteAddr().(*net.TCPAddr).IP)
			_, _ = io.Copy(conn, conn) // the client reports failures
		}()
	}
}
