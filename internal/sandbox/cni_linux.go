package sandbox

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"golang.org/x/sys/unix"
)

// attachment is one network namespace of a pod, as a container runtime sees it.
type attachment struct {
	id, path string
	host     *host
}

// callPlugin runs ambient-cni as a runtime does after the primary plugin, whose
// work the supervisor has done itself.
func (s *supervisor) callPlugin(ctx context.Context, command string, p *pod, a attachment) error {
	result := &types100.Result{
		CNIVersion: "1.0.0",
		Interfaces: []*types100.Interface{{Name: uplinkName, Sandbox: a.path}},
	}
	for _, ip := range a.host.ips {
		result.IPs = append(result.IPs, &types100.IPConfig{Interface: types100.Int(0), Address: *hostNet(ip)})
	}
	config, err := json.Marshal(map[string]any{
		"cniVersion": result.CNIVersion, "name": "sandbox", "type": "ambient-cni", "prevResult": result,
		"agent_socket": cniSocket, "exclude_namespaces": []string{"kube-system", meshNamespace},
	})
	if err != nil {
		return err
	}
	stdin, err := memoryFile(config)
	if err != nil {
		return err
	}
	defer stdin.Close()
	stdout, err := memoryFile(nil)
	if err != nil {
		return err
	}
	defer stdout.Close()
	log, err := openLog(s.path(logsName, "cni-"+p.node.name+".log"))
	if err != nil {
		return err
	}
	defer log.Close()

	plugin, err := s.reaper.start(launch{
		ns: p.node.host.ns, path: s.plan.Plugin, dir: p.node.dir, args: []string{s.plan.Plugin},
		env: []string{
			"CNI_COMMAND=" + command, "CNI_CONTAINERID=" + a.id, "CNI_NETNS=" + a.path,
			"CNI_IFNAME=" + uplinkName, "CNI_PATH=" + p.node.dir,
			fmt.Sprintf("CNI_ARGS=IgnoreUnknown=1;K8S_POD_NAMESPACE=%s;K8S_POD_NAME=%s;K8S_POD_UID=%s",
				p.object.Namespace, p.object.Name, p.object.UID),
		},
		stdio: [3]uintptr{stdin.Fd(), stdout.Fd(), log.Fd()},
	})
	if err != nil {
		return err
	}
	status := plugin.wait(ctx)
	if status == 0 {
		return nil
	}
	var failure types.Error
	if json.NewDecoder(io.NewSectionReader(stdout, 0, maxMessage)).Decode(&failure) != nil {
		return fmt.Errorf("CNI %s: the plugin exited with status %d", command, status)
	}
	return fmt.Errorf("CNI %s: error %d: %w", command, failure.Code, &failure)
}

func memoryFile(content []byte) (*os.File, error) {
	fd, err := unix.MemfdCreate("cni", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "cni")
	if _, err := file.WriteAt(content, 0); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}
