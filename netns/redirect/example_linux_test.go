package redirect_test

import (
	"errors"
	"fmt"
	"log"

	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect"
)

func Example() {
	pod, err := netns.New()
	if err != nil {
		log.Fatal(err)
	}
	defer pod.Close()
	r, err := redirect.New(redirect.Auto)
	if err != nil {
		log.Fatal(err)
	}
	defer r.Close()

	config := redirect.Config{IPv6: true, DNS: true, ExcludeOutboundPorts: []uint16{5432}}
	fmt.Println("bare:", errors.Is(r.Verify(pod, config), redirect.ErrNotCaptured))
	if err := r.Apply(pod, config); err != nil {
		log.Fatal(err)
	}
	fmt.Println("drift:", r.Verify(pod, config))
	// Output:
	// bare: true
	// drift: <nil>
}
