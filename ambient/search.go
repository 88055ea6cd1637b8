package ambient

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/ambientd/ambientd/netns"
)

// searchResult holds the namespaces that one scan of the node found, until their pods take them.
type searchResult struct {
	err   error
	paths map[netns.ID]string

	mu    sync.Mutex
	found map[string]*netns.NS
}

func search(args *AmbientArgs, pods []netns.Pod) *searchResult {
	found, err := netns.Finder{Dir: args.NetnsDir, Proc: args.ProcDir}.Find(pods)
	if err != nil {
		err = fmt.Errorf("search for the pod's network namespace: %w", err)
	}
	result := &searchResult{found: found, err: err, paths: map[netns.ID]string{}}
	// Without the directory, namespaces are found through /proc and have no path.
	entries, _ := os.ReadDir(args.NetnsDir)
	for _, entry := range entries {
		path := filepath.Join(args.NetnsDir, entry.Name())
		if id, ok := idAt(path); ok {
			result.paths[id] = path
		}
	}
	return result
}

func (r *searchResult) take(uid string) *sandbox {
	r.mu.Lock()
	defer r.mu.Unlock()
	ns := r.found[uid]
	if ns == nil {
		return nil
	}
	delete(r.found, uid)
	return &sandbox{ns: ns, path: r.paths[ns.ID()]}
}

func (r *searchResult) close() {
	for _, ns := range r.found {
		_ = ns.Close()
	}
}
