// Idemproxy is a reverse proxy that makes an HTTP service in any language safe to retry.
//
//	idemproxy -upstream http://localhost:3000 -single-tenant
//
// Run idemproxy -h for the flags. The manual is docs/proxy.md.
package main

import (
	"context"
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/redis/go-redis/v9/logging"
)

//go:embed usage.txt
var usage string

const (
	exitFailure = 1
	exitUsage   = 2
)

// An environment holds the standard streams and environment variables, which tests replace.
type environment struct {
	stdout, stderr io.Writer
	getenv         func(string) string
}

func main() {
	logging.Disable() // go-redis logs errors that it also returns
	// Ctrl-C also ends the reader of a piped log, and the next log line would then kill the process.
	signal.Ignore(syscall.SIGPIPE)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal terminates the process immediately
	os.Exit(runProgram(ctx, os.Args[1:], environment{os.Stdout, os.Stderr, os.Getenv}))
}

// runProgram serves until ctx ends, and returns the exit status.
func runProgram(ctx context.Context, args []string, env environment) int {
	opts, err := parseOptions(args, env.getenv)
	switch {
	case errors.Is(err, flag.ErrHelp):
		fmt.Fprint(env.stdout, usage)
		return 0
	case err != nil:
		fmt.Fprintf(env.stderr, "idemproxy: %v; see idemproxy -h\n", err)
		return exitUsage
	}
	if err := runProxy(ctx, opts, env); err != nil {
		fmt.Fprintln(env.stderr, "idemproxy:", translateError(err))
		return exitFailure
	}
	return 0
}
