package kube

import (
	"testing"

	"github.com/ambientd/ambientd/internal/testkit/leaks"
)

func TestMain(m *testing.M) { leaks.Main(m) }
