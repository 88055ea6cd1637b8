package ambient_test

import (
	"context"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"sync/atomic"

	"github.com/ambientd/ambientd/ambient"
	"github.com/ambientd/ambientd/cniserver"
)

// This agent enrols every pod on its node that has not opted out.
func ExampleNewServer() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()

	args := ambient.DefaultArgs()
	args.NodeName = os.Getenv("NODE_NAME")
	args.Membership.EnrollByDefault = true
	args.Logger = slog.Default()

	var ready atomic.Bool
	server, err := ambient.NewServer(ctx, &ready, cniserver.DefaultSocket, args)
	if err == nil {
		err = server.Run(ctx)
	}
	if err != nil {
		log.Print(err)
	}
}
