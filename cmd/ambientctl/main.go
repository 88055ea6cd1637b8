// Command ambientctl runs and inspects an ambientd mesh.
package main

import (
	"os"

	"github.com/ambientd/ambientd/internal/ctl/cli"
	"github.com/ambientd/ambientd/internal/ctl/helm"
)

func main() { os.Exit(cli.Main(os.Args[1:], helm.Run)) }
