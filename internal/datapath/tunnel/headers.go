package tunnel

import (
	"net/http"
	"strconv"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// Field is one header. Its name is in lower case.
type Field struct{ Name, Value string }

// Fields is a header list, without pseudo-headers.
type Fields []Field

// Get returns the first value of name, or "".
func (fields Fields) Get(name string) string {
	for _, f := range fields {
		if f.Name == name {
			return f.Value
		}
	}
	return ""
}

// Request is a CONNECT.
type Request struct {
	Authority string
	Fields    Fields
}

// Response is the answer to a CONNECT.
type Response struct {
	Status int
	Fields Fields
}

// fieldList collects and checks one decoded header block.
type fieldList struct {
	method, authority, scheme, path, status string

	fields    Fields
	room      int
	malformed bool
}

func (l *fieldList) add(f hpack.HeaderField) {
	l.room -= int(f.Size())
	if l.room < 0 {
		return
	}
	if !httpguts.ValidHeaderFieldValue(f.Value) {
		l.malformed = true
	}
	var pseudo *string
	switch f.Name {
	case ":method":
		pseudo = &l.method
	case ":authority":
		pseudo = &l.authority
	case ":scheme":
		pseudo = &l.scheme
	case ":path":
		pseudo = &l.path
	case ":status":
		pseudo = &l.status
	default:
		l.malformed = l.malformed || !ValidField(Field{f.Name, f.Value})
		l.fields = append(l.fields, Field{f.Name, f.Value})
		return
	}
	l.malformed = l.malformed || *pseudo != "" || f.Value == "" || len(l.fields) > 0
	*pseudo = f.Value
}

// ValidField reports whether HTTP/2 allows f.
func ValidField(f Field) bool {
	switch f.Name {
	case "connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade":
		return false
	case "te":
		return f.Value == "trailers"
	}
	for i := range len(f.Name) {
		if 'A' <= f.Name[i] && f.Name[i] <= 'Z' {
			return false
		}
	}
	return httpguts.ValidHeaderFieldName(f.Name) && httpguts.ValidHeaderFieldValue(f.Value)
}

func (l *fieldList) hasRequestFields() bool { return l.method+l.authority+l.scheme+l.path != "" }

func (l *fieldList) validRequest() bool {
	if l.method == http.MethodConnect {
		return l.authority != "" && l.scheme+l.path+l.status == "" && !l.malformed
	}
	return l.method != "" && l.scheme != "" && l.path != "" && l.status == "" && !l.malformed
}

func (t *Tunnel) onFragment(fragment []byte, last bool) error {
	in := &t.Input
	if len(in.Block) > 0 || !last {
		in.Block = append(in.Block, fragment...)
		fragment = in.Block
	}
	if !last {
		return t.charge()
	}
	id := in.BlockStream
	in.Block, in.BlockStream = nil, 0

	list, decoder := &t.w.fields, t.decoder
	*list = fieldList{fields: list.fields[:0], room: t.config.MaxHeaderBytes, malformed: in.BlockBad}
	if decoder == nil {
		decoder = t.w.decoder
	}
	_, err := decoder.Write(fragment)
	closeErr := decoder.Close()
	if err != nil || closeErr != nil {
		t.w.decoder = hpack.NewDecoder(0, list.add) // it may have stopped in mid-field
		return &protocolError{http2.ErrCodeCompression, "header block cannot be decoded"}
	}
	if list.room < 0 {
		t.config.Account.reached(LimitHeaderSize)
	}

	if !t.client && id > t.LastStream && id%2 == 1 {
		t.LastStream = id
		return t.onRequest(id, list, in.BlockEnd)
	}
	s, err := t.stream(id)
	switch {
	case err != nil:
		return err
	case s == nil && !t.client && !t.wasReset(id):
		return &protocolError{http2.ErrCodeStreamClosed, "HEADERS on a closed stream"}
	case s == nil:
		return nil
	case s.sock.FinQueued:
		return t.streamFault(id, http2.ErrCodeStreamClosed)
	case t.client && s.Phase == phaseAsked:
		return t.onResponse(s, list, in.BlockEnd)
	case !in.BlockEnd, list.malformed, list.hasRequestFields(), list.status != "":
		return t.streamFault(id, http2.ErrCodeProtocol)
	}
	s.peerEnded() // trailers
	return nil
}

func (t *Tunnel) onRequest(id uint32, list *fieldList, ended bool) error {
	switch {
	case list.room < 0:
		t.refuse(id, http.StatusRequestHeaderFieldsTooLarge, ended)
	case !list.validRequest():
		return t.streamFault(id, http2.ErrCodeProtocol)
	case list.method != http.MethodConnect:
		t.refuse(id, http.StatusBadRequest, ended)
	case t.GoneAway:
		t.sendReset(id, http2.ErrCodeRefusedStream)
	case len(t.streams) >= t.config.MaxStreams:
		t.config.Account.reached(LimitStreams)
		t.sendReset(id, http2.ErrCodeRefusedStream)
	default:
		s := t.newStream(id)
		s.sock.FinQueued = ended
		t.dispatch(s, Request{list.authority, list.fields})
		return nil
	}
	return t.charge()
}

func (t *Tunnel) dispatch(s *Stream, r Request) {
	s.Phase, s.Parked = phaseAsked, nil
	t.setups++
	t.owner.Connect(s, r)
}

func (t *Tunnel) onResponse(s *Stream, list *fieldList, ended bool) error {
	status, err := strconv.Atoi(list.status)
	switch {
	case err != nil, len(list.status) != 3, status < 100, list.malformed, list.room < 0,
		list.hasRequestFields(), status < 200 && ended:
		return t.streamFault(s.ID, http2.ErrCodeProtocol)
	case status < 200:
		return t.charge()
	}
	answer := s.answer
	s.answer, s.sock.FinQueued = nil, ended
	s.setPhase(phaseAnswered)
	if status == StatusBypassed && ended {
		s.close(nil)
	} else if status != http.StatusOK {
		s.Abort(nil)
	}
	answer(s, Response{status, list.fields}, nil)
	return nil
}

func (t *Tunnel) refuse(id uint32, status int, peerEnded bool, fields ...Field) {
	t.sendHeaders(id, true, Fields{{":status", strconv.Itoa(status)}}, fields)
	if !peerEnded {
		t.sendReset(id, http2.ErrCodeNo)
	}
}

// sendHeaders writes every field as a literal that is not indexed, so neither
// end holds any header state. A field that HTTP/2 forbids is left out.
func (t *Tunnel) sendHeaders(id uint32, end bool, pseudo, fields Fields) {
	// Saying that the table's size is 0 in each block satisfies every decoder
	// without our remembering whether it has been said.
	const tableSizeZero, minFrameSize = 0x20, 1 << 14
	block := append(t.w.block[:0], tableSizeZero)
	for _, f := range pseudo {
		block = appendField(block, f)
	}
	for _, f := range fields {
		if ValidField(f) {
			block = appendField(block, f)
		}
	}
	t.w.block = block
	n := min(len(block), minFrameSize)
	_ = t.framer().WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block[:n], EndStream: end, EndHeaders: n == len(block)})
	for block = block[n:]; len(block) > 0; block = block[n:] {
		n = min(len(block), minFrameSize)
		_ = t.framer().WriteContinuation(id, n == len(block), block[:n])
	}
}

// appendField encodes a literal without indexing (RFC 7541, section 6.2.2).
// hpack.Encoder would spend time on Huffman coding to save a few bytes.
func appendField(block []byte, f Field) []byte {
	block = append(block, 0)
	for _, s := range [...]string{f.Name, f.Value} {
		n := len(s)
		if n >= 127 {
			block = append(block, 127)
			for n -= 127; n >= 128; n >>= 7 {
				block = append(block, byte(n)|128)
			}
		}
		block = append(append(block, byte(n)), s...)
	}
	return block
}
