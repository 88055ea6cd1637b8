package proxy

import (
	"bytes"
	"crypto/tls"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// The file holds a parcel as version 1 of the format first wrote it, with a
// value in every field. It must never be written again.
const storedParcel = "testdata/parcel-v1.gob"

var newFormat = flag.String("write-parcel", "", "write a parcel with every field set to this file")

// leaves calls visit for each field that holds a value, by its path.
func leaves(path string, v reflect.Value, visit func(string, reflect.Value)) {
	switch v.Interface().(type) {
	case time.Time, netip.AddrPort, []byte:
		visit(path, v)
		return
	}
	switch v.Kind() {
	case reflect.Pointer:
		if v.IsNil() {
			v.Set(reflect.New(v.Type().Elem()))
		}
		leaves(path, v.Elem(), visit)
	case reflect.Slice, reflect.Array:
		if v.Len() == 0 {
			v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		}
		leaves(path, v.Index(0), visit)
	case reflect.Struct:
		for i := range v.NumField() {
			leaves(path+"."+v.Type().Field(i).Name, v.Field(i), visit)
		}
	default:
		visit(path, v)
	}
}

func fullParcel() *parcel {
	p := new(parcel)
	leaves("", reflect.ValueOf(p), func(path string, v reflect.Value) {
		switch v.Interface().(type) {
		case time.Time:
			v.Set(reflect.ValueOf(time.Unix(1e9, 0).UTC()))
		case netip.AddrPort:
			v.Set(reflect.ValueOf(netip.MustParseAddrPort("10.0.0.1:80")))
		case []byte:
			v.SetBytes(bytes.Repeat([]byte{1}, 32))
		case bool:
			v.SetBool(true)
		default:
			if v.CanInt() {
				v.SetInt(3)
			} else if v.CanUint() {
				v.SetUint(3)
			} else {
				v.SetString(path)
			}
		}
	})
	state := &p.Link.Tunnel
	state.TLS.Suite, state.TLS.Client = tls.TLS_AES_128_GCM_SHA256, false
	state.Session.OurWindow, state.Streams[0].Flow.Window = 1<<16, 1<<16
	return p
}

func describe(p *parcel) (lines []string) {
	leaves("", reflect.ValueOf(p), func(path string, v reflect.Value) { lines = append(lines, fmt.Sprintf("%s = %v", path, v)) })
	return lines
}

var storedDescriptors = []int{10, 11, 12, 13, 14, 15, 16}

func TestEveryFieldOfAStoredParcelIsStillRead(t *testing.T) {
	if *newFormat != "" {
		data, _, err := fullParcel().encode()
		expect.NoError(t, err)
		p, err := decodeParcel(data, storedDescriptors)
		expect.NoError(t, errors.Join(err, os.WriteFile(*newFormat, data, 0o644)))
		expect.NoError(t, os.WriteFile(*newFormat+".txt", []byte(strings.Join(describe(p), "\n")+"\n"), 0o644))
	}
	data, err := os.ReadFile(storedParcel)
	expect.NoError(t, err)
	want, err := os.ReadFile(storedParcel + ".txt")
	expect.NoError(t, err)
	p, err := decodeParcel(data, storedDescriptors)
	expect.NoError(t, err)
	got := describe(p)
	for line := range strings.Lines(string(want)) {
		if !slices.Contains(got, strings.TrimSuffix(line, "\n")) {
			t.Errorf("no longer read: %s", line)
		}
	}
}

func FuzzParcel(f *testing.F) {
	data, err := os.ReadFile(storedParcel)
	expect.NoError(f, err)
	f.Add(data, uint8(len(storedDescriptors)))
	f.Add(data[:len(data)/2], uint8(0))
	f.Fuzz(func(t *testing.T, data []byte, count uint8) {
		fds := make([]int, count)
		for i := range fds {
			fds[i] = 100 + i
		}
		p, err := decodeParcel(data, fds)
		if err != nil {
			return
		}
		again, sent, err := p.encode()
		expect.NoError(t, err)
		if _, err := decodeParcel(again, sent); err != nil || !slices.Equal(sent, fds) {
			t.Errorf("an accepted parcel cannot be passed on: %v, descriptors %v", err, sent)
		}
		if p.Link != nil && slices.ContainsFunc(p.Link.Tunnel.Streams, func(s tunnel.StreamState) bool {
			return s.Socket.FD != noSocket && !slices.Contains(fds, s.Socket.FD)
		}) {
			t.Error("a stream names a descriptor that was not sent")
		}
	})
}
