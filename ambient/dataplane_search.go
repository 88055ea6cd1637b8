package ambient

import (
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/netns"
)

// searchResult holds the namespaces that one scan of the node found, until their pods take them.
type searchResult struct {
	err error

	mu    sync.Mutex
	found map[string]*podNetns
}

// search looks for the pods' namespaces in one scan of the node. The host's is never a pod's.
func (d *MeshDataplane) search(pods []netns.Pod) *searchResult {
	found, err := netns.Finder{Dir: d.args.NetnsDir, Proc: d.args.ProcDir}.Find(pods)
	result := &searchResult{found: map[string]*podNetns{}}
	if err != nil {
		result.err = codedError{status.NotLocated, fmt.Errorf("search for the pod's network namespace: %w", err)}
	}
	pathless := map[netns.ID]*podNetns{}
	for uid, ns := range found {
		if ns.ID() == d.host.ID() {
			_ = ns.Close()
			continue
		}
		result.found[uid] = &podNetns{NS: ns}
		pathless[ns.ID()] = result.found[uid]
	}
	// A path makes it cheap to tell later that the namespace is still in use.
	for path := range namespacePaths(d.args) {
		if len(pathless) == 0 {
			break
		}
		if id, _ := idAt(path); pathless[id] != nil {
			pathless[id].path = path
			delete(pathless, id)
		}
	}
	return result
}

// namespacePaths yields the runtime's mounts and then each process's namespace. Either directory may be missing.
func namespacePaths(args *AmbientArgs) iter.Seq[string] {
	return func(yield func(string) bool) {
		mounts, _ := os.ReadDir(args.NetnsDir)
		for _, entry := range mounts {
			if !yield(filepath.Join(args.NetnsDir, entry.Name())) {
				return
			}
		}
		processes, _ := os.ReadDir(args.ProcDir)
		for _, entry := range processes {
			if _, err := strconv.Atoi(entry.Name()); err == nil && !yield(filepath.Join(args.ProcDir, entry.Name(), "ns/net")) {
				return
			}
		}
	}
}

func (r *searchResult) take(uid string) *podNetns {
	r.mu.Lock()
	defer r.mu.Unlock()
	ns := r.found[uid]
	delete(r.found, uid)
	return ns
}

func (r *searchResult) close() {
	for _, ns := range r.found {
		ns.close()
	}
}
