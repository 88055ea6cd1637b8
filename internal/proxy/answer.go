package proxy

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/sys/nfqueue"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// answer is how a client's connect fails.
type answer uint32

const (
	silence            answer = 0 // the client tries again until its own time is up
	refused            answer = wellknown.RefuseMark
	hostUnreachable    answer = wellknown.HostUnreachableMark
	networkUnreachable answer = wellknown.NetworkUnreachableMark
	prohibited         answer = wellknown.ProhibitedMark
)

func (a answer) give(queue int, syn nfqueue.Packet) {
	if a == silence {
		syn.Drop(queue)
	} else {
		syn.Repeat(queue, uint32(a))
	}
}

// answerTo gives a client what the network gave the proxy. Whatever the mesh itself will not do is refused.
func answerTo(err error) answer {
	if status, ok := errors.AsType[*statusError](err); ok {
		return status.answer
	}
	for _, quiet := range []error{os.ErrDeadlineExceeded, context.DeadlineExceeded, unix.ETIMEDOUT, errNoAnswer, tunnel.ErrSilent, errClientLeft, errPodStopped} {
		if errors.Is(err, quiet) {
			return silence
		}
	}
	switch {
	case errors.Is(err, unix.EHOSTUNREACH):
		return hostUnreachable
	case errors.Is(err, unix.ENETUNREACH):
		return networkUnreachable
	case errors.Is(err, unix.EACCES):
		return prohibited
	}
	return refused
}

// A peer's 503 says in this header of RFC 9209 how its own dial failed. Without it, as from ztunnel, the dial was refused.
const proxyStatusHeader = "proxy-status"

var proxyErrors = map[answer]string{
	silence: "connection_timeout", hostUnreachable: "destination_unavailable",
	networkUnreachable: "destination_ip_unroutable", prohibited: "destination_ip_prohibited",
}

func proxyStatus(err error) tunnel.Fields {
	name := proxyErrors[answerTo(err)]
	if name == "" {
		return nil
	}
	return tunnel.Fields{{Name: proxyStatusHeader, Value: "ambientd; error=" + name}}
}

// statusError is a peer's refusal. Its text is ztunnel's.
type statusError struct {
	status int
	answer answer
}

func newStatusError(r tunnel.Response) *statusError {
	_, name, _ := strings.Cut(r.Fields.Get(proxyStatusHeader), "error=")
	for a, known := range proxyErrors {
		if strings.HasPrefix(name, known) {
			return &statusError{r.Status, a}
		}
	}
	return &statusError{r.Status, refused}
}

func (e *statusError) Error() string {
	return fmt.Sprintf("http status: %d %s", e.status, http.StatusText(e.status))
}
