// Command ambientctl runs and inspects an ambientd mesh.
package main

import (
	"os"

	"github.com/ambientd/ambientd/internal/cli"
)

func main() { os.Exit(cli.Main(os.Args[1:])) }
