package proxy

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

// startSOCKS5 learns the destination from the client, for a workload that has
// no capture rules. It accepts first and resets on failure.
func (sh *shard) startSOCKS5(fd int, client netip.AddrPort, t ticket) {
	pod, p := sh.pod, sh.pod.proxy
	sh.offload(func(ctx context.Context) func() {
		file := os.NewFile(uintptr(fd), "SOCKS5 client")
		defer file.Close()
		ctx, cancel := context.WithTimeout(ctx, p.config.Limits.HandshakeTimeout)
		defer cancel()
		defer context.AfterFunc(ctx, func() { _ = file.SetDeadline(time.Now()) })()
		destination, err := readSOCKS5(file, func(host string) (netip.Addr, error) {
			addresses, err := p.resolver.Resolve(ctx, host, client.Addr())
			return cmp.Or(addresses...), err
		})
		if err == nil {
			fd, err = rawfd.Dup(file)
		}
		return func() {
			if err != nil {
				pod.release(t)
				pod.turnAway(path{Source: client, Destination: destination}, fmt.Errorf("SOCKS5: %w", err))
				return
			}
			sh.startOutbound(&caller{ends: ends{client: client, destination: destination}, fd: fd, shard: sh}, t)
		}
	})
}

// readSOCKS5 serves the start of RFC 1928: CONNECT, with no authentication.
func readSOCKS5(client io.ReadWriter, resolve func(string) (netip.Addr, error)) (netip.AddrPort, error) {
	const version, noAuthentication, commandConnect, typeIPv4, typeName, typeIPv6 = 5, 0, 1, 1, 3, 4
	var err error
	read := func(n int) []byte {
		buf := make([]byte, n)
		if err == nil {
			_, err = io.ReadFull(client, buf)
		}
		return buf
	}
	require := func(ok bool, what string) {
		if err == nil && !ok {
			err = errors.New(what)
		}
	}
	write := func(reply ...byte) {
		if err == nil {
			_, err = client.Write(reply)
		}
	}

	require(read(1)[0] == version, "the client does not speak version 5")
	require(slices.Contains(read(int(read(1)[0])), noAuthentication), "the client insists on authentication")
	write(version, noAuthentication)
	request := read(4)
	require(request[0] == version && request[1] == commandConnect, "only CONNECT is supported")
	var ip netip.Addr
	switch request[3] {
	case typeIPv4:
		ip = netip.AddrFrom4([4]byte(read(4)))
	case typeIPv6:
		ip = netip.AddrFrom16([16]byte(read(16)))
	case typeName:
		host := string(read(int(read(1)[0])))
		if err == nil {
			ip, err = resolve(host)
		}
	default:
		require(false, "unknown address type")
	}
	port := binary.BigEndian.Uint16(read(2))
	write(version, 0, 0, typeIPv4, 0, 0, 0, 0, 0, 0)
	return netip.AddrPortFrom(ip.Unmap(), port), err
}
