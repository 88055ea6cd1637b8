package health

// Code is a kind of Finding. Scripts rely on its value.
type Code string

// What can be wrong with the parts.
const (
	NotInstalled      Code = "NotInstalled"
	PartMissing       Code = "PartMissing"
	AgentDown         Code = "AgentDown"
	AgentSilent       Code = "AgentSilent"
	AgentCannotEnroll Code = "AgentCannotEnroll"
	AgentNotReady     Code = "AgentNotReady"
	EarlyConnect      Code = "EarlyConnect"
	ProxyDown         Code = "ProxyDown"
	ProxySilent       Code = "ProxySilent"
	ProxyNotReady     Code = "ProxyNotReady"
	ProxyWithoutAgent Code = "ProxyWithoutAgent"
	ProxyDisconnected Code = "ProxyDisconnected"
	ConfigRefused     Code = "ConfigRefused"
	ControlDown       Code = "ControlDown"
	ControlNotReady   Code = "ControlNotReady"
	ControlElsewhere  Code = "ControlElsewhere"
)

// What can be wrong with a pod or another object.
const (
	StillCaptured  Code = "StillCaptured"
	NoAgent        Code = "NoAgent"
	RulesMissing   Code = "RulesMissing"
	RulesDiffer    Code = "RulesDiffer"
	PortTaken      Code = "PortTaken"
	NotEnrolled    Code = "NotEnrolled"
	NotServed      Code = "NotServed"
	NoCertificate  Code = "NoCertificate"
	AgentWarning   Code = "AgentWarning"
	Plaintext      Code = "Plaintext"
	Excluded       Code = "Excluded"
	NotAsWritten   Code = "NotAsWritten"
	ManifestBroken Code = "ManifestBroken"
)

// Severity says how bad a finding is.
type Severity string

// A Problem breaks connections or leaves pods outside the mesh. A Warning may be intended.
const (
	Problem Severity = "problem"
	Warning Severity = "warning"
)

// Finding is one thing that is wrong.
type Finding struct {
	Severity Severity `json:"severity"`
	Code     Code     `json:"code"`
	Subject  string   `json:"subject"`
	Cause    string   `json:"cause"`
	Remedy   string   `json:"remedy"`
}
