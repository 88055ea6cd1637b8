package ca

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"
)

const maxReportSize = 64 << 20

// Report is what one replica knows about the progress of a rotation. It writes one every ReportInterval.
type Report struct {
	// Beat goes up with each report, so that a reader can tell a live replica without comparing clocks.
	Beat       uint64 `json:"beat"`
	Generation string `json:"generation"`
	// Places are the nodes and VMs that have meshed workloads, and so must have a proxy.
	Places  []string      `json:"places"`
	Proxies []ProxyReport `json:"proxies"`
	// Issued is the last certificate that this replica gave out during the rotation, by proxy name and identity.
	Issued map[string]map[string]Issuance `json:"issued"`
}

// ReportInterval is how often a replica reports.
const ReportInterval = 500 * time.Millisecond

// ProxyReport is a proxy that is connected to a replica.
type ProxyReport struct {
	Name  string `json:"name"`
	Place string `json:"place"`
	// Confirms is true of a proxy that renews when told to, and then reports the Generation that it has reached.
	Confirms   bool   `json:"confirms,omitempty"`
	Generation string `json:"generation,omitempty"`
	// Holds are the identities of any other proxy. It has taken a step when each has been issued again.
	Holds []string `json:"holds,omitempty"`
}

// Issuance is one certificate.
type Issuance struct {
	Generation string `json:"generation"`
	UnixMilli  int64  `json:"unixMilli"`
}

// Encode returns the stored form: gzipped JSON, since a ConfigMap holds only 1 MiB.
func (r *Report) Encode() ([]byte, error) {
	var buf bytes.Buffer
	w := gzip.NewWriter(&buf)
	err := errors.Join(json.NewEncoder(w).Encode(r), w.Close())
	return buf.Bytes(), err
}

func decodeReport(data []byte) (*Report, error) {
	r, err := gzip.NewReader(bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	report := &Report{}
	return report, json.NewDecoder(io.LimitReader(r, maxReportSize)).Decode(report)
}

// outstanding lists what has not reached generation. The live reports say who is there;
// all of them say what was issued, since that stays true when a replica is gone.
func outstanding(generation string, live, all map[string]*Report, ignore []string) []string {
	if len(live) == 0 {
		return []string{"control: no replica is reporting"}
	}
	renewed := func(proxy, id string) bool {
		var last Issuance
		for _, r := range all {
			if i := r.Issued[proxy][id]; i.UnixMilli > last.UnixMilli {
				last = i
			}
		}
		return last.Generation == generation
	}
	var waits []string
	served := map[string]bool{}
	for replica, r := range live {
		if r.Generation != generation {
			waits = append(waits, fmt.Sprintf("control replica %s: has not loaded this step", replica))
		}
		for _, p := range r.Proxies {
			served[p.Place] = true
			if slices.Contains(ignore, p.Place) {
				continue
			}
			old := slices.DeleteFunc(slices.Clone(p.Holds), func(id string) bool { return renewed(p.Name, id) })
			if p.Confirms && p.Generation != generation {
				waits = append(waits, fmt.Sprintf("%s: the proxy is renewing its certificates", cmp.Or(p.Place, p.Name)))
			} else if len(old) > 0 {
				waits = append(waits, fmt.Sprintf("%s: the proxy has yet to renew %d of %d certificates, such as %s", cmp.Or(p.Place, p.Name), len(old), len(p.Holds), old[0]))
			}
		}
	}
	for _, r := range live {
		for _, place := range r.Places {
			if !served[place] && !slices.Contains(ignore, place) {
				waits = append(waits, place+": has meshed workloads, but its proxy is not connected")
			}
		}
	}
	slices.Sort(waits)
	return slices.Compact(waits)
}
