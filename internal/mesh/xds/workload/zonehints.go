package workload

import (
	"fmt"

	"google.golang.org/protobuf/types/known/anypb"
)

// ZoneHintsExtension names the workload extension that holds ZoneHints.
const ZoneHintsExtension = "ambientd.io/zone-hints"

// Extension wraps the hints for a workload's extensions field.
func (h *ZoneHints) Extension() (*Extension, error) {
	config, err := anypb.New(h)
	if err != nil {
		return nil, fmt.Errorf("encoding zone hints: %w", err)
	}
	return &Extension{Name: ZoneHintsExtension, Config: config}, nil
}
