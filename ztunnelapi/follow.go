package ztunnelapi

import (
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/ztunnelapi/internal/zdspb"
)

// follower applies the requests of one connection to a client's handler.
type follower struct {
	*Client
	// snapshot holds the pods named so far. It is nil once the snapshot has ended.
	snapshot map[string]bool
	retries  map[string]retry
	retryAt  time.Time // zero while there are no retries
}

// retry is a pod that the handler refused. istio-cni does not send such a pod
// again if it was part of a snapshot, so trying again is the proxy's job.
type retry struct {
	workload Workload
	netns    *os.File
}

func newFollower(c *Client) *follower {
	return &follower{Client: c, snapshot: map[string]bool{}, retries: map[string]retry{}}
}

func (f *follower) follow(conn *net.UnixConn) error {
	_, judges := f.config.Handler.(Judge)
	if err := send(conn, &zdspb.Hello{Version: zdspb.Hello_V1, Judges: judges}, nil); err != nil {
		return err
	}
	in := &receiver{conn: conn}
	for {
		if err := conn.SetReadDeadline(f.retryAt); err != nil {
			return err
		}
		var request zdspb.Request
		fds, result := in.receive(&request)
		switch {
		case result == nil:
			result = f.apply(&request, fds)
		case errors.Is(result, os.ErrDeadlineExceeded):
			f.retryAll()
			continue
		case !errors.Is(result, errMalformed):
			return result
		}
		if err := send(conn, ackResponse(result), nil); err != nil {
			return err
		}
		// The two ends may no longer agree, and a new snapshot settles that.
		if errors.Is(result, errMalformed) {
			return result
		}
	}
}

// apply carries out one request. It owns fds.
func (f *follower) apply(request *zdspb.Request, fds []int) error {
	if err := f.validate(request, len(fds)); err != nil {
		rawfd.CloseAll(fds)
		return fmt.Errorf("%w: %w", errMalformed, err)
	}
	switch payload := request.Payload.(type) {
	case *zdspb.Request_Add:
		pod := payload.Add.Pod
		w := Workload{UID: payload.Add.Uid, Name: pod.Name, Namespace: pod.Namespace, ServiceAccount: pod.ServiceAccount}
		if f.snapshot != nil {
			f.snapshot[w.UID] = true
		}
		f.abandonRetry(w.UID)
		err := f.add(w, os.NewFile(uintptr(fds[0]), "netns"))
		if err != nil {
			f.config.Logger.Error("cannot serve a pod; retrying", "pod", w.Namespace+"/"+w.Name, "error", err)
		}
		return err
	case *zdspb.Request_Judge:
		return f.judge(payload.Judge)
	case *zdspb.Request_Keep:
		if f.snapshot != nil {
			f.snapshot[payload.Keep.Uid] = true
		}
	case *zdspb.Request_Delete:
		delete(f.snapshot, payload.Delete.Uid)
		f.abandonRetry(payload.Delete.Uid)
		f.config.Handler.DeleteWorkload(payload.Delete.Uid)
	case *zdspb.Request_SnapshotEnd:
		f.config.Logger.Info("received the node agent's pods", "pods", len(f.snapshot))
		f.config.Handler.RetainWorkloads(f.snapshot)
		f.snapshot = nil
		f.setUnready(nil)
		f.markSynced()
	}
	return nil
}

func (f *follower) validate(request *zdspb.Request, fds int) error {
	wantFDs := 0
	switch payload := request.Payload.(type) {
	case nil:
		return errors.New("unknown kind of request")
	case *zdspb.Request_Add:
		if payload.Add.GetUid() == "" || payload.Add.GetPod() == nil {
			return errors.New("an add must have a UID and name its pod")
		}
		wantFDs = 1
	case *zdspb.Request_SnapshotEnd:
		if f.snapshot == nil {
			return errors.New("the snapshot has ended already")
		}
	}
	if fds != wantFDs {
		return fmt.Errorf("it carries %d descriptors and should carry %d", fds, wantFDs)
	}
	return nil
}

// add gives the handler a duplicate of netns, and keeps the original if there
// has to be another attempt.
func (f *follower) add(w Workload, netns *os.File) error {
	dup, err := duplicate(netns)
	if err == nil {
		err = f.config.Handler.AddWorkload(w, dup)
	}
	f.setFailed(w.UID, err)
	if err == nil {
		delete(f.retries, w.UID)
		netns.Close()
		return nil
	}
	f.retries[w.UID] = retry{workload: w, netns: netns}
	if f.retryAt.IsZero() {
		f.retryAt = time.Now().Add(f.config.RetryInterval)
	}
	return err
}

func (f *follower) retryAll() {
	for _, r := range f.retries {
		if f.add(r.workload, r.netns) == nil {
			f.config.Logger.Info("serving a pod that had failed", "pod", r.workload.Namespace+"/"+r.workload.Name)
		}
	}
	f.retryAt = time.Time{}
	if len(f.retries) > 0 {
		f.retryAt = time.Now().Add(f.config.RetryInterval)
	}
}

func (f *follower) abandonRetry(uid string) {
	if r, ok := f.retries[uid]; ok {
		r.netns.Close()
		delete(f.retries, uid)
		f.setFailed(uid, nil)
	}
}

// abandonRetries forgets every failed pod. The next snapshot brings back those
// that still exist.
func (f *follower) abandonRetries() {
	for uid := range f.retries {
		f.abandonRetry(uid)
	}
}
