// Command probe is the application in the test pods: a static program that is a
// server, a client and an observer of its node.
//
//	probe                          wait for a signal
//	probe serve [ADDRESS]          echo on 8080, answer HTTP on 8081; first reach ADDRESS
//	probe call ADDRESS             one exchange; prints the server's name and the address that it saw
//	probe reach ADDRESS            call until that works
//	probe load ADDRESS HELD        hold connections and open new ones until stdin ends
//	probe hold ADDRESS HELD        only hold them
//	probe lookup NAME              print a name's addresses
//	probe get URL                  print an HTTP response's body
//	probe sniff                    count the probes' packets in this network namespace until stdin ends
//	probe kill CONTAINER-ID        SIGKILL a container's processes; needs the node's PID namespace
//	probe files DIRECTORY          print each file's name, and its content if that is small
//
// load, hold and sniff print "ready" when they have begun, and their counts as JSON at the end.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "probe:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) == 0 {
		awaitSignal()
		return nil
	}
	switch command, args := args[0], args[1:]; {
	case command == "serve" && len(args) <= 1:
		return serve(args)
	case command == "call" && len(args) == 1:
		greeting, err := call(args[0])
		fmt.Print(greeting)
		return err
	case command == "reach" && len(args) == 1:
		reach(args[0])
		return nil
	case (command == "load" || command == "hold") && len(args) == 2:
		return load(untilStdinEnds(), args[0], args[1], command == "load")
	case command == "lookup" && len(args) == 1:
		addresses, err := net.LookupHost(args[0])
		fmt.Println(strings.Join(addresses, "\n"))
		return err
	case command == "get" && len(args) == 1:
		return get(args[0])
	case command == "sniff" && len(args) == 0:
		return sniff(untilStdinEnds())
	case command == "kill" && len(args) == 1:
		return killContainer(args[0])
	case command == "files" && len(args) == 1:
		return printFiles(args[0])
	}
	return errors.New("usage: probe [serve|call|reach|load|hold|lookup|get|sniff|kill|files] ARGS")
}

func awaitSignal() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT)
	<-signals
}

func untilStdinEnds() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer cancel()
		_, _ = io.Copy(io.Discard, os.Stdin) // an error ends it too
	}()
	return ctx
}
