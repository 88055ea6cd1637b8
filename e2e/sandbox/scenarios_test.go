package sandbox_test

import (
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/scenario"
)

func TestScenariosThroughOurProxies(t *testing.T)   { runScenarios(t, 0) }
func TestScenariosWithZtunnelAsClient(t *testing.T) { runScenarios(t, scenario.ZtunnelClient) }
func TestScenariosWithZtunnelAsServer(t *testing.T) { runScenarios(t, scenario.ZtunnelServer) }
func TestScenariosWithZtunnelAtBothEnds(t *testing.T) {
	runScenarios(t, scenario.ZtunnelClient|scenario.ZtunnelServer)
}

func runScenarios(t *testing.T, peers scenario.Peers) {
	t.Parallel()
	scenario.Run(t, scenario.InSandbox(t, peers))
}
