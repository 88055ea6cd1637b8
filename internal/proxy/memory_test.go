package proxy

import (
	"math"
	"testing"
	"testing/fstest"
)

func TestTheMemoryLimitIsTheLowestOfTheCgroupAndThoseAboveIt(t *testing.T) {
	for _, c := range []struct {
		name, groups string
		files        map[string]string
		want         int64
	}{
		{"no cgroups", "", nil, math.MaxInt64},
		{"no limit", "0::/\n", map[string]string{"memory.max": "max\n"}, math.MaxInt64},
		{"a container's namespace", "0::/\n", map[string]string{"memory.max": "1000\n"}, 1000},
		{"a limit on the pod", "0::/pod/proxy\n", map[string]string{"pod/proxy/memory.max": "max\n", "pod/memory.max": "2000\n", "other/memory.max": "1\n"}, 2000},
		{"outside the namespace", "0::/../..\n", map[string]string{"memory.max": "1000\n"}, 1000},
		{"version 1", "5:cpu:/other\n4:memory:/pod\n0::/\n", map[string]string{
			"memory/memory.limit_in_bytes": "9223372036854771712\n", "memory/pod/memory.limit_in_bytes": "3000\n", "memory/other/memory.limit_in_bytes": "1\n",
		}, 3000},
		{"version 1 in a container", "4:hugetlb,memory:/pod/proxy\n", map[string]string{"memory/memory.limit_in_bytes": "4000\n"}, 4000},
	} {
		root := fstest.MapFS{"proc/self/cgroup": {Data: []byte(c.groups)}}
		for name, text := range c.files {
			root["sys/fs/cgroup/"+name] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := cgroupLimit(root); got != c.want {
			t.Errorf("%s: %d, want %d", c.name, got, c.want)
		}
	}
}
