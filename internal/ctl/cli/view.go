package cli

import (
	"context"

	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/live"
)

// view is a running mesh, and what its proxies should hold.
type view struct {
	*live.Mesh
	*explain.World
	parts live.Parts
	// guessed says why the default settings stand in for control's.
	guessed error
}

func observe(ctx context.Context, m *live.Mesh) (*view, error) {
	parts, err := m.Parts(ctx)
	if err != nil {
		return nil, err
	}
	objects, err := m.Objects(ctx)
	if err != nil {
		return nil, err
	}
	settings, guessed := m.Settings(ctx, parts)
	world, err := explain.NewWorld(settings, objects)
	return &view{m, world, parts, guessed}, err
}
