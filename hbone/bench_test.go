package hbone_test

import (
	"fmt"
	"io"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/hbone"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// BenchmarkThroughput sends bulk data one way through one tunnel on loopback,
// with no capture, routing or policy. Both ends run in this process.
func BenchmarkThroughput(b *testing.B) {
	for _, count := range []int{1, 8} {
		b.Run(fmt.Sprint("streams=", count), func(b *testing.B) {
			const size = 256 << 10
			server := serve(b, hbone.Server{Handler: accepting(func(s *hbone.Stream) {
				n, _ := io.CopyBuffer(struct{ io.Writer }{io.Discard}, s, make([]byte, size))
				fmt.Fprint(s, n)
			})})
			d := dialer(b, hbone.Options{})
			streams := make([]*hbone.Stream, count)
			for i := range streams {
				streams[i] = dial(b, d, server.addr(), authority)
			}
			chunk := make([]byte, size)
			b.SetBytes(int64(count * size))
			b.ResetTimer()
			var senders errgroup.Group
			for _, s := range streams {
				senders.Go(func() error { return sendAll(s, chunk, b.N) })
			}
			expect.NoError(b, senders.Wait())
		})
	}
}

// sendAll returns once the server has counted every byte.
func sendAll(s *hbone.Stream, chunk []byte, times int) error {
	for range times {
		if _, err := s.Write(chunk); err != nil {
			return err
		}
	}
	if err := s.CloseWrite(); err != nil {
		return err
	}
	var arrived int
	if _, err := fmt.Fscan(s, &arrived); err != nil {
		return err
	}
	if sent := times * len(chunk); arrived != sent {
		return fmt.Errorf("%d of %d bytes arrived", arrived, sent)
	}
	return nil
}
