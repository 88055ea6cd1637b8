package handover

import (
	"net/netip"
	"syscall"
	"time"
)

// Version names the messages of channel.go and the types of this file, whose gob
// encoding is a parcel. It changes only when an older release would misread
// what a newer one sends.
//
// gob matches fields by name. A field may be added if its zero value means what
// older releases did. None may change its name, its type or its meaning, so no
// type here refers to another package of the product.
const Version = 1

// Revision counts the additions to Version that an older successor would drop
// unread. A predecessor uses them only if the successor's hello has that revision.
// Revision 1 adds Parcel.Workload, Parcel.Setups, Parcel.Totals and Conn.Setup.
// Revision 2 adds Parcel.Gate, set-ups whose SYN is held or whose server has been
// reached, and a DetachedStream that ends in a reset.
const Revision = 2

// NoSocket stands in for a descriptor that is absent.
const NoSocket = -1

// Parcel is what changes hands at once: a pod's listeners, one tunnel with its
// streams, a few connections that are in no tunnel, or the traffic counters.
type Parcel struct {
	Pod   string // the UID
	Netns Netns
	Shard int

	Listeners []Listener
	DNS       []int
	Link      *Link
	Streams   []DetachedStream
	Relays    []RelayedConn

	Workload *Workload // comes with the listeners
	Setups   []Conn    // each has a Setup without a stream
	Totals   []Totals  // belong to no pod

	Gate *Gate // comes with the listeners

	Affinities []Affinity // come with the listeners
	Lookups    []Lookup   // likewise

	// Like Totals, these belong to no pod. The most recent flows come first.
	Coverage []Coverage
	Flows    []Traffic
}

// Lookup is a name for which DNS has given a pod an address. The oldest of an address comes first.
type Lookup struct {
	Address netip.Addr
	Host    string
	Trusted bool
}

// Coverage is a flow.Coverage.
type Coverage struct {
	Namespace      string
	Since          time.Time
	Forgotten      uint64
	ForgottenUntil time.Time
}

// Traffic is a flow.Flow, without the count of its open connections.
type Traffic struct {
	Key                             TrafficKey
	Connections, BytesUp, BytesDown uint64
	First, Last                     time.Time
}

// TrafficKey is a flow.Key.
type TrafficKey struct {
	Source, Destination              End
	Port                             uint16
	Service, Name                    string
	Inbound, Outside, MutualTLS, Old bool
	Unverified                       bool
	Outcome, DryRun                  Outcome
}

// End is a flow.End.
type End struct {
	Namespace, Workload, Pod, Identity string
	Address                            netip.Addr
}

// Outcome is a flow.Outcome.
type Outcome struct{ Verdict, Policy, Reason string }

// Affinity keeps a pod with one endpoint of a Service's port.
type Affinity struct {
	Service, Endpoint string // a key and a UID
	Port              uint16
	Used              time.Time
}

// Gate is the socket of a pod's netfilter queues, and the SYNs that wait in them.
type Gate struct {
	FD   int
	SYNs []SYN
}

// SYN is held, or has passed and is not yet a socket. Its Setup follows in a later parcel, if it has not failed by then.
type SYN struct {
	Client, Destination netip.AddrPort
	Inbound, Passed     bool
	ID, Sequence, Mark  uint32
	Device              int
	First, Last         time.Time
}

// Workload lets a successor serve a pod whose namespace the agent cannot send.
type Workload struct {
	Name, Namespace, ServiceAccount string
	NetnsFD                         int
}

// Netns identifies a network namespace by its file.
type Netns struct{ Dev, Ino uint64 }

// Role says what a listener is for.
type Role uint8

// The roles.
const (
	RoleOutbound Role = iota + 1
	RolePlaintext
	RoleHBONE
	RoleSOCKS5
)

// Listener is a listening socket.
type Listener struct {
	Role        Role
	FD          int
	Transparent bool // applications are dialled from the client's address
}

// Link is a tunnel and its connections.
type Link struct {
	State  LinkState
	Tunnel Tunnel
	Conns  []Conn // one for each of Tunnel.Streams, and empty for a parked one
}

// DetachedStream has left its tunnel, and only has data left to deliver. It ends
// in a reset unless its socket has FinQueued.
type DetachedStream struct {
	Stream Stream
	Conn   Conn
}

// RelayedConn is a connection that needs no tunnel.
type RelayedConn struct {
	Relay Relay
	Conn  Conn
}

// Relay joins the application's socket to the remote one.
type Relay struct{ Local, Remote Socket }

// LinkState is the proxy's linkState.
type LinkState struct {
	Peer                       Identity
	Expires                    time.Time
	Local, Remote              netip.AddrPort
	Key                        PoolKey
	Inner, Server, Transparent bool
}

// Identity is an identity.Peer.
type Identity struct {
	ID      string
	Serials []uint64
}

// PoolKey is the proxy's poolKey.
type PoolKey struct {
	Source, Workload string
	Address          netip.AddrPort
	Identities       string // joined by newlines
	AppPort          bool
}

// Tunnel is a tunnel.State.
type Tunnel struct {
	Session Session
	TLS     TLS
	Socket  Socket
	Unread  []byte
	Streams []Stream
}

// Session is a tunnel.Session.
type Session struct {
	Input                                           Input
	LastStream, PeerStreams                         uint32
	Resets                                          [16]uint32
	SendWindow, RecvWindow, OurWindow, PeerWindow   int32
	MaxFrameSize                                    int
	SettingsSeen, SettingsAcked, Draining, GoneAway bool
}

// Input is a tunnel.Input.
type Input struct {
	Preface            int
	Frame              []byte
	Stream             uint32
	Left, Padding      int
	PadLength, End     bool
	Block              []byte
	BlockStream        uint32
	BlockEnd, BlockBad bool
}

// TLS is a tlsrecord.State.
type TLS struct {
	Suite              uint16
	Read, Write        Keys
	Message            []byte
	Client, UpdateOwed bool
}

// Keys are a tlsrecord.Keys.
type Keys struct {
	Secret []byte
	Seq    uint64
}

// Socket is a tunnel.SocketState.
type Socket struct {
	FD     int
	Ends   Ends
	Queued []byte
}

// Ends are a tunnel.Ends.
type Ends struct {
	ReadEOF, FinQueued, FinSent bool
	Broken                      syscall.Errno
}

// Stream is a tunnel.StreamState.
type Stream struct {
	Flow   Flow
	Socket Socket
}

// Flow is a tunnel.Flow.
type Flow struct {
	Parked                         *Request
	ID                             uint32
	SendWindow, RecvWindow, Window int32
	Phase                          uint8 // 0 is asked, 1 parked, 2 answered and 3 open
}

// Request is a CONNECT that nobody has acted on.
type Request struct {
	Authority string
	Fields    []Field
}

// Field is a header.
type Field struct{ Name, Value string }

// Conn is what the proxy knows about a connection.
type Conn struct {
	Path   Path
	Record *Record
	Setup  *Setup
	Flow   *TrafficKey // without it, the successor counts an open connection as new
	Joint  *Joint      // of a RelayedConn, or a Setup with a Server
}

// Joint is the server's half of a connection between two pods of the proxy. It comes with the client's half, whose
// remote socket is the server's. A successor that does not read it carries on with the client's half alone.
type Joint struct {
	Pod    string
	Netns  Netns
	Path   Path
	Record *Record
	Flow   *TrafficKey
	Peers  []Identity
}

// Setup is a connection whose client and server have not been joined. None of
// the client's bytes have been read.
type Setup struct {
	FD          int      // the client's socket, or NoSocket if its SYN is in the Gate
	Transparent bool     // as in the Listener that accepted an inbound client
	Tried       []string // the UIDs of the next hops that have failed
	// Route is set if an outbound connection has a stream or a Server. Without either, the successor starts afresh.
	Route *Route
	// Server is set if a dial has succeeded.
	Server *Dialled
}

// Dialled is a socket to a server.
type Dialled struct{ FD int }

// Route is the part of a mesh.Route that is not in the connection's Path.
type Route struct {
	Authority                   string
	Workload, Service           string // the UID and the key
	Identities, InnerIdentities []string
	Retry                       bool
}

// Path is the proxy's path.
type Path struct {
	Source, Destination, Actual netip.AddrPort
	Identity, Host              string
	Inbound, Outside            bool
	Protocol                    uint8 // 0 is TCP, 1 HBONE and 2 double HBONE
}

// Record is a telemetry.Saved.
type Record struct {
	Facts                       Facts
	Start                       time.Time
	RequestBytes, ResponseBytes uint64
}

// Totals are a telemetry.Totals.
type Totals struct {
	Labels                      Labels
	RequestBytes, ResponseBytes uint64
	Closed                      map[string]uint64 // by the value of the response_flags label
}

// Facts are a telemetry.Facts.
type Facts struct {
	Labels                               Labels
	SourceAddr, DestinationAddr          netip.AddrPort
	Authority, SourcePod, DestinationPod string
}

// Labels identify a metric series.
type Labels struct {
	Inbound, MutualTLS  bool
	Source, Destination Peer
	Service             Service
}

// Peer is one end of a connection, as metrics describe it.
type Peer struct{ Workload, Namespace, App, Version, Principal, Cluster, Region, Zone string }

// Service is the service that a connection was addressed to.
type Service struct{ Hostname, Name, Namespace string }
