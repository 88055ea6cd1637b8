// Command ambientctl runs and inspects an ambientd mesh.
package main

import (
	"os"

	"github.com/ambientd/ambientd/internal/cli"
	"github.com/ambientd/ambientd/internal/helm"
)

func main() { os.Exit(cli.Main(os.Args[1:], helm.Run)) }
