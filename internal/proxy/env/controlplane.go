package env

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/ambientd/ambientd/internal/proxy/controlconn"
)

const (
	defaultRoot  = "./var/run/secrets/istio/root-cert.pem"
	defaultToken = "./var/run/secrets/tokens/istio-token"
	metaPrefix   = "ISTIO_META_"
)

// proxyConfig is the part of Istio's ProxyConfig that ztunnel reads.
type proxyConfig struct {
	DiscoveryAddress string            `yaml:"discoveryAddress"`
	AdminPort        uint16            `yaml:"proxyAdminPort"`
	StatsPort        uint16            `yaml:"statsPort"`
	Concurrency      *uint16           `yaml:"concurrency"`
	Metadata         map[string]string `yaml:"proxyMetadata"`
}

// proxyConfig reads PROXY_CONFIG, whose metadata then stands in for the
// ISTIO_META_ variables that are not set.
func (r *reader) proxyConfig() (file proxyConfig) {
	if err := yaml.Unmarshal([]byte(r.vars["PROXY_CONFIG"]), &file); err != nil {
		r.faults = append(r.faults, fmt.Errorf("PROXY_CONFIG: %w", err))
	}
	for key, value := range file.Metadata {
		name := metaPrefix + strings.TrimPrefix(key, metaPrefix)
		r.vars[name] = r.text(name, value)
	}
	return file
}

func (r *reader) controlPlane(c *Config, discoveryAddress string) {
	istiod := "localhost:15012"
	if r.vars["KUBERNETES_SERVICE_HOST"] != "" {
		istiod = "istiod.istio-system.svc:15012"
	}
	common := controlconn.Options{ClusterID: c.Cluster}
	if c.Dedicated {
		common.Mark = c.Sockets.Mark
	}
	switch token := r.vars["AUTH_TOKEN"]; {
	case token == "" && exists(defaultToken):
		common.TokenFile = defaultToken
	// A path whose file is not there yet must not be sent as the token itself.
	case exists(token) || strings.HasPrefix(token, "/") || strings.HasPrefix(token, "./"):
		common.TokenFile = token
	default:
		common.Token = token
	}
	common.Exchange = r.exchange()
	c.XDS = r.connection("XDS", common, cmp.Or(discoveryAddress, istiod))
	c.CA = r.connection("CA", common, istiod)

	c.Metadata = map[string]any{}
	for key, value := range r.withPrefix(metaPrefix) {
		c.Metadata[key] = value
	}
	for key, text := range r.withPrefix("ISTIO_METAJSON_") {
		var value any
		if err := json.Unmarshal([]byte(text), &value); err != nil {
			r.faults = append(r.faults, fmt.Errorf("ISTIO_METAJSON_%s: %w", key, err))
		}
		c.Metadata[key] = value
	}
}

func (r *reader) connection(kind string, o controlconn.Options, defaultAddress string) controlconn.Options {
	// Here alone, empty differs from unset: it turns the connection off.
	if _, set := r.vars[kind+"_ADDRESS"]; !set {
		r.vars[kind+"_ADDRESS"] = defaultAddress
	}
	o.Address = parsed(r, kind+"_ADDRESS", "", parseAddress)
	o.RootCA = r.text(kind+"_ROOT_CA", defaultRoot)
	o.AltHostname = r.vars["ALT_"+kind+"_HOSTNAME"]
	o.Headers = map[string]string{}
	for name, value := range r.withPrefix(kind + "_HEADER_") {
		if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) {
			// The value may be a credential, so the error leaves it out.
			r.faults = append(r.faults, fmt.Errorf("%s_HEADER_%s: not a valid header", kind, name))
		}
		o.Headers[strings.ToLower(name)] = value
	}
	return o
}

// exchange reads the optional RFC 8693 step between the proxy's token and the control plane.
func (r *reader) exchange() *controlconn.Exchange {
	if r.vars["TOKEN_EXCHANGE_URL"] == "" {
		return nil
	}
	e := &controlconn.Exchange{
		URL:              r.vars["TOKEN_EXCHANGE_URL"],
		RootCA:           r.vars["TOKEN_EXCHANGE_ROOT_CA"],
		Audience:         r.vars["TOKEN_EXCHANGE_AUDIENCE"],
		Scope:            r.vars["TOKEN_EXCHANGE_SCOPE"],
		SubjectTokenType: r.vars["TOKEN_EXCHANGE_SUBJECT_TYPE"],
	}
	if e.Check() != nil {
		r.fail("TOKEN_EXCHANGE_URL", "want an https:// URL")
	}
	return e
}

func parseAddress(text string) (string, error) {
	address := strings.TrimSuffix(strings.TrimPrefix(text, "https://"), "/")
	if !strings.Contains(address, ":") {
		address += ":443"
	}
	host, port, err := net.SplitHostPort(address)
	if number, _ := strconv.ParseUint(port, 10, 32); err != nil || host == "" || number == 0 || number > 65535 {
		return "", errors.New("want HOST:PORT or https://HOST:PORT")
	}
	return address, nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
