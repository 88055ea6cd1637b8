package proxy

import (
	"fmt"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/datapath/tlsrecord"
	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/flow"
	"github.com/ambientd/ambientd/internal/proxy/handover"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// The file holds a parcel as version 1 of the format first wrote it, with a
// value in every field. It must never be written again.
const storedParcel = "testdata/parcel-v1.gob"

var storedDescriptors = []int{10, 11, 12, 13, 14, 15, 16}

// leaves calls visit for each field that holds a value, by its path. It gives
// each nil pointer and each empty slice on the way an element.
func leaves(path string, v reflect.Value, visit func(string, reflect.Value)) {
	switch v.Interface().(type) {
	case time.Time, netip.Addr, netip.AddrPort, []byte:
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

func setNonZero(v reflect.Value) {
	switch v.Interface().(type) {
	case time.Time:
		v.Set(reflect.ValueOf(time.Unix(1e9, 0).UTC()))
	case netip.AddrPort:
		v.Set(reflect.ValueOf(netip.MustParseAddrPort("10.0.0.1:80")))
	case netip.Addr:
		v.Set(reflect.ValueOf(netip.MustParseAddr("10.0.0.1")))
	case flow.Verdict:
		v.SetString("deny")
	case []byte:
		v.SetBytes([]byte{1})
	case bool:
		v.SetBool(true)
	case map[string]uint64:
		v.Set(reflect.ValueOf(map[string]uint64{"-": 1}))
	case string:
		v.SetString("text")
	default:
		v.Set(reflect.ValueOf(3).Convert(v.Type()))
	}
}

func decodeParcel(data []byte, fds []int) (*handover.Parcel, error) {
	p, err := handover.Decode(data, fds)
	if err != nil {
		return nil, err
	}
	return p, checkParcel(p)
}

func TestEveryFieldOfAStoredParcelIsStillRead(t *testing.T) {
	data, err := os.ReadFile(storedParcel)
	expect.NoError(t, err)
	want, err := os.ReadFile(storedParcel + ".txt")
	expect.NoError(t, err)
	p, err := decodeParcel(data, storedDescriptors)
	expect.NoError(t, err)
	var got []string
	leaves("", reflect.ValueOf(p), func(path string, v reflect.Value) { got = append(got, fmt.Sprintf("%s = %v\n", path, v)) })
	for line := range strings.Lines(string(want)) {
		if !slices.Contains(got, line) {
			t.Errorf("no longer read: %s", line)
		}
	}
}

// carriesEveryField sets one field at a time, so that a swap of two shows too.
func carriesEveryField[Live, Packed any](t *testing.T, pack func(Live) Packed, unpack func(Packed) Live) {
	var paths []string
	leaves("", reflect.ValueOf(new(Live)), func(path string, _ reflect.Value) { paths = append(paths, path) })
	for _, only := range paths {
		var live Live
		leaves("", reflect.ValueOf(&live), func(path string, v reflect.Value) {
			if path == only {
				setNonZero(v)
			}
		})
		if !reflect.DeepEqual(unpack(pack(live)), live) {
			t.Errorf("the handover format does not carry %T%s", live, only)
		}
	}
}

func TestTheFormatCarriesEveryFieldOfExportedState(t *testing.T) {
	carriesEveryField(t, packTunnel, unpackTunnel)
	carriesEveryField(t, packLinkState, unpackLinkState)
	carriesEveryField(t, packPath, unpackPath)
	carriesEveryField(t, packRecord, unpackRecord)
	carriesEveryField(t, packTotals, unpackTotals)
	carriesEveryField(t, packFlowKey, unpackFlowKey)
}

// A new field must either join the exported state and the format, or be one
// that the next proxy can do without. Add it here once that is decided.
func TestEveryFieldOfLiveStateIsCarriedOrRebuilt(t *testing.T) {
	socket, _ := reflect.TypeFor[tunnel.Stream]().FieldByName("sock")
	for live, fields := range map[reflect.Type]struct{ carried, rebuilt string }{
		reflect.TypeFor[tunnel.Tunnel](): {"Session sock tls unread streams", `w config owner client decoder waiting delay delayedAt setups
			effort timer born heard used refilled drained pinged silent allowance scheduled ending closed`},
		reflect.TypeFor[tunnel.Stream]():    {"Flow sock", "w t observer answer cause ending bulk scheduled waiting"},
		reflect.TypeFor[tunnel.Relay]():     {"local remote", "w observer ending effort scheduled closed"},
		socket.Type:                         {"Ends queue fd", "holding readable thorough spurned"},
		reflect.TypeFor[tlsrecord.Conn]():   {"suiteID client read write message updateOwed", "suite idleRecords"},
		reflect.TypeFor[telemetry.Record](): {"labels source destination authority sourcePod destinationPod start request response", "traffic series ended"},
		reflect.TypeFor[listener]():         {"Listener", "home retry scheduled closed"},
		reflect.TypeFor[link]():             {"linkState tunnel", "shard proven listed retire"},
		reflect.TypeFor[inbound]():          {"conn stream caller app request transparent", "link arrival foreign target verdict judged meeting dial giveUp"},
		reflect.TypeFor[outbound]():         {"conn caller route tried stream remote", "source routed failure stale standsIn addresses unresolved dial key link baggage timer egress searched offered plainOnly meeting"},
		reflect.TypeFor[joint]():            {"client server peers", "judged"},
		reflect.TypeFor[caller]():           {"ends fd syn", "shard origin setup due timer outcome"},
		reflect.TypeFor[heldSYN]():          {"SYN ends first last state", "caller fd"},
		reflect.TypeFor[conn]():             {"path carrier record flow joint", "shard prev next ticket over guarded device connectedBy"},
	} {
		decided := strings.Fields(fields.carried + " " + fields.rebuilt)
		for field := range live.Fields() {
			if !slices.Contains(decided, field.Name) {
				t.Errorf("%s.%s is lost in a handover", live, field.Name)
			}
		}
	}
}

func TestTheFormatsNumbersKeepTheirMeanings(t *testing.T) {
	for number, protocol := range []mesh.Protocol{mesh.TCP, mesh.HBONE, mesh.DoubleHBONE} {
		if got := packPath(path{Protocol: protocol}).Protocol; int(got) != number {
			t.Errorf("%s is written as %d, want %d", protocol, got, number)
		}
	}
	roles := []handover.Role{handover.RoleOutbound, handover.RolePlaintext, handover.RoleHBONE, handover.RoleSOCKS5}
	if !slices.Equal(roles, []handover.Role{1, 2, 3, 4}) {
		t.Errorf("the roles are written as %v", roles)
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
		again, sent, err := p.Encode()
		expect.NoError(t, err)
		if _, err := decodeParcel(again, sent); err != nil || !slices.Equal(sent, fds) {
			t.Errorf("an accepted parcel cannot be passed on: %v, descriptors %v", err, sent)
		}
		if p.Link != nil && slices.ContainsFunc(p.Link.Tunnel.Streams, func(s handover.Stream) bool {
			return s.Socket.FD != noSocket && !slices.Contains(fds, s.Socket.FD)
		}) {
			t.Error("a stream names a descriptor that was not sent")
		}
	})
}
