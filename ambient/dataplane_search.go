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
	err   error
	paths map[netns.ID]string

	mu    sync.Mutex
	found map[string]*netns.NS
}

// search looks for the pods' namespaces in one scan of the node. The host's is never a pod's.
func (d *MeshDataplane) search(pods []netns.Pod) *searchResult {
	result := search(d.args, pods)
	for uid, ns := range result.found {
		if ns.ID() == d.host.ID() {
			result.take(uid).close()
		}
	}
	return result
}

func search(args *AmbientArgs, pods []netns.Pod) *searchResult {
	found, err := netns.Finder{Dir: args.NetnsDir, Proc: args.ProcDir}.Find(pods)
	if err != nil {
		err = codedError{status.NotLocated, fmt.Errorf("search for the pod's network namespace: %w", err)}
	}
	result := &searchResult{found: found, err: err, paths: map[netns.ID]string{}}
	for _, ns := range found {
		result.paths[ns.ID()] = ""
	}
	// A path makes it cheap to tell later that the namespace is still in use.
	missing := len(result.paths)
	for path := range namespacePaths(args) {
		if missing == 0 {
			break
		}
		id, _ := idAt(path)
		if known, wanted := result.paths[id]; wanted && known == "" {
			result.paths[id] = path
			missing--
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
	if ns == nil {
		return nil
	}
	delete(r.found, uid)
	return &podNetns{NS: ns, path: r.paths[ns.ID()]}
}

func (r *searchResult) close() {
	for _, ns := range r.found {
		_ = ns.Close()
	}
}
