package netns_test

import (
	"fmt"
	"log"
	"net"

	"github.com/ambientd/ambientd/netns"
)

func Example() {
	ns, err := netns.New()
	if err != nil {
		log.Fatal(err)
	}
	defer ns.Close()

	// The listener stays in the namespace after Do returns.
	var listener net.Listener
	err = ns.Do(func() (err error) {
		listener, err = net.Listen("tcp4", ":8080")
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	defer listener.Close()

	fmt.Println(ns.Listeners())
	// Output: [tcp 0.0.0.0:8080] <nil>
}
