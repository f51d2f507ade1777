package main

import (
	"context"
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/testing/testserver"
)

func TestStartupErrorNamesRemedy(t *testing.T) {
	t.Chdir(t.TempDir())
	address := findFreeAddress(t)
	upstream := startService(t, nil)
	nonDurableRedis := testserver.StartRedis(t, "appendonly no")
	for _, test := range []struct {
		flags, secrets string
		status         int
		expected       string
	}{
		{flags: "", status: exitUsage, expected: "-auth-url URL or -scope-header NAME, or pass -single-tenant"},
		{flags: "-single-tenant -scope-header X-User", status: exitUsage, expected: "only one of"},
		{flags: "-scope-header authorization", status: exitUsage, expected: "use -auth-url"},
		{flags: "-scope-header X-User:", status: exitUsage, expected: "a header's name"},
		{flags: "-scope-header X-User -trusted-proxies none", status: exitUsage, expected: "the gateway's address"},
		{flags: "-auth-url /auth", status: exitUsage, expected: "set -auth-url to an http or https URL"},
		{flags: "-single-tenant -upstream localhost:3000", status: exitUsage, expected: "such as http://localhost:3000"},
		{flags: "-single-tenant -upstream http://user:hunter2@localhost", status: exitUsage, expected: "user or password"},
		{flags: "-single-tenant -upstream http://localhost?a=b", status: exitUsage, expected: "query"},
		{flags: "-single-tenant redis://:hunter2@localhost", status: exitUsage, expected: "must be a flag"},
		{flags: "-single-tenant -store=", status: exitUsage, expected: "-store is empty"},
		{flags: "-single-tenant -dialect paypal", status: exitUsage, expected: "default, ietf or stripe"},
		{flags: "-single-tenant -ttl 0", status: exitUsage, expected: "-ttl must be greater than 0"},
		{flags: "-single-tenant -ttl 7d", status: exitUsage, expected: "such as 30s or 168h"},
		{flags: "-single-tenant -auth-timeout -1s", status: exitUsage, expected: "-auth-timeout must be greater than 0"},
		{flags: "-single-tenant -trusted-proxies nginx", status: exitUsage, expected: "CIDR"},
		{flags: "-single-tenant -key-header a:b", status: exitFailure, expected: "-key-header has an invalid header name"},
		{flags: "-single-tenant -upstream http://" + address, status: exitFailure, expected: "the proxy's own address"},
		{flags: "-single-tenant -listen " + upstream.Listener.Addr().String(), status: exitFailure, expected: "set -listen to a free"},
		{flags: "-single-tenant -store records.db", status: exitFailure, expected: "must start with sqlite:"},
		{flags: "-single-tenant -store redis://" + nonDurableRedis.Addr, status: exitFailure, expected: "set appendonly yes"},
		{flags: "-single-tenant", secrets: "hunter2!", status: exitFailure, expected: "openssl rand"},
		{flags: "-single-tenant", secrets: "c2hvcnQ=", status: exitFailure, expected: "IDEMPOTENCY_SECRETS"},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second) // stops a proxy that starts
		var stderr strings.Builder
		getenv := func(name string) string { return map[string]string{"IDEMPOTENCY_SECRETS": test.secrets}[name] }
		args := strings.Fields("-listen " + address + " -upstream " + upstream.URL + " " + test.flags)
		status := runProgram(ctx, args, environment{stderr: &stderr, getenv: getenv})
		cancel()
		message := stderr.String()
		if status != test.status || !strings.Contains(message, test.expected) {
			t.Errorf("%s: got exit status %d and %q, expected %d and %q", test.flags, status, message, test.status, test.expected)
		}
		if strings.Contains(message, "hunter2") || strings.Contains(message, "Config.") {
			t.Errorf("%s: got %q, expected no password and no Go field", test.flags, message)
		}
	}
}

func TestUsageDescribesEveryFlag(t *testing.T) {
	var stdout strings.Builder
	if status := runProgram(t.Context(), []string{"-h"}, environment{stdout: &stdout}); status != 0 {
		t.Errorf("got exit status %d, expected 0", status)
	}
	new(options).defineFlags(new(textFlags)).VisitAll(func(f *flag.Flag) {
		requireNoError(t, checkContains(stdout.String(), "\n  -"+f.Name+" "))
	})
}

func TestAddressWithoutHostIsLoopback(t *testing.T) {
	for _, address := range []string{"0", ":0"} {
		listener, err := openListener("-listen", address)
		requireNoError(t, err)
		listener.Close()
		requireNoError(t, checkContains(listener.Addr().String(), "127.0.0.1:"))
	}
}

func TestStoreComesFromFlagThenEnvironment(t *testing.T) {
	for flags, expected := range map[string]string{"": "sqlite:variable.db", "-store sqlite:flag.db": "sqlite:flag.db"} {
		getenv := func(name string) string { return map[string]string{"IDEMPOTENCY_STORE": "sqlite:variable.db"}[name] }
		o, err := parseOptions(strings.Fields("-upstream http://localhost:3000 -single-tenant "+flags), getenv)
		requireNoError(t, err)
		if o.location.URL != expected {
			t.Errorf("%q: got the store %s, expected %s", flags, o.location.URL, expected)
		}
	}
}

func TestStoreOnAnotherHostRequiresServiceName(t *testing.T) {
	for flags, expected := range map[string]string{
		"-store sqlite:records.db":                     "http://localhost:3000",
		"-store sqlite://data/records.db":              "http://localhost:3000",
		"-store redis://LOCALHOST:6379":                "http://localhost:3000",
		"-store postgres://user@[::1]/shop":            "http://localhost:3000",
		"-store redis://store.invalid -service orders": "orders",
		"-store redis://store.invalid":                 "",
		"-store postgres://a.invalid:1,b.invalid/shop": "",
		"-store postgres:///shop":                      "",
	} {
		o, err := parseOptions(strings.Fields("-upstream http://localhost:3000/ -single-tenant "+flags), func(string) string { return "" })
		if expected == "" {
			requireNoError(t, checkContains(fmt.Sprint(err), "requires -service"))
		} else if err != nil || o.config.ServiceName != expected {
			t.Errorf("%s: got %+v and %v, expected the service name %s", flags, o, err, expected)
		}
	}
}
