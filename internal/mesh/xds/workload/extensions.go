package workload

import (
	"fmt"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

// The names of our extensions.
const (
	ZoneHintsExtension = "ambientd.io/zone-hints"
	WorkloadExtension  = "ambientd.io/workload"
	ServiceExtension   = "ambientd.io/service"
)

// Extend adds m to a resource's extensions, unless it is empty. It also leaves
// out one with text that is not UTF-8, which no API server would have accepted.
func Extend(extensions []*Extension, name string, m proto.Message) []*Extension {
	if proto.Size(m) == 0 {
		return extensions
	}
	config, err := anypb.New(m)
	if err != nil {
		return extensions
	}
	return append(extensions, &Extension{Name: name, Config: config})
}

// ReadExtension fills m from the extension with that name, if there is one.
func ReadExtension(extensions []*Extension, name string, m proto.Message) error {
	for _, extension := range extensions {
		if extension.GetName() != name {
			continue
		}
		if err := extension.GetConfig().UnmarshalTo(m); err != nil {
			return fmt.Errorf("reading the extension %s: %w", name, err)
		}
	}
	return nil
}
