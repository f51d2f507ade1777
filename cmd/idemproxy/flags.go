package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"time"
)

// textFlags are the flags that are parsed after the flag package, whose errors would
// print a URL's password.
type textFlags struct{ upstream, authURL, dialect, keyHeader, trustedProxies string }

// defineFlags returns a flag set that is bound to o and text. usage.txt describes the flags.
func (o *options) defineFlags(text *textFlags) *flag.FlagSet {
	flags := flag.NewFlagSet("idemproxy", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&text.upstream, "upstream", "", "")
	flags.StringVar(&o.listenAddress, "listen", "127.0.0.1:8080", "")
	flags.StringVar(&o.adminAddress, "admin-listen", "", "")
	flags.StringVar(&text.authURL, "auth-url", "", "")
	flags.StringVar(&o.scopeHeader, "scope-header", "", "")
	flags.BoolVar(&o.isSingleTenant, "single-tenant", false, "")
	flags.StringVar(&o.location.URL, "store", "", "")
	flags.StringVar(&o.config.ServiceName, "service", "", "")
	flags.StringVar(&o.location.Prefix, "prefix", "", "")
	flags.StringVar(&o.location.Schema, "schema", "", "")
	flags.StringVar(&o.location.Table, "table", "", "")
	flags.StringVar(&text.dialect, "dialect", "default", "")
	flags.StringVar(&text.keyHeader, "key-header", "Idempotency-Key", "")
	flags.Var((*durationFlag)(&o.config.TTL), "ttl", "")
	flags.Var((*durationFlag)(&o.config.Wait), "wait", "")
	flags.BoolVar(&o.config.DeduplicateSDKRetries, "sdk-retries", false, "")
	flags.Int64Var(&o.config.MaxRequestBytes, "max-request-bytes", 0, "")
	flags.Int64Var(&o.config.MaxResponseBytes, "max-response-bytes", 0, "")
	flags.Var((*durationFlag)(&o.authTimeout), "auth-timeout", "")
	flags.Var((*durationFlag)(&o.shutdownTimeout), "shutdown-timeout", "")
	flags.StringVar(&text.trustedProxies, "trusted-proxies", "127.0.0.0/8,::1", "")
	flags.BoolVar(&o.rewritesHost, "rewrite-host", false, "")
	return flags
}

// checkFlagValues rejects the values that would otherwise select a flag's default. An unset
// shell variable must not select a different store.
func checkFlagValues(flags *flag.FlagSet) (err error) {
	flags.Visit(func(f *flag.Flag) {
		isPositive := true
		switch value := f.Value.(flag.Getter).Get().(type) {
		case int64:
			isPositive = value > 0
		case time.Duration:
			isPositive = value > 0 || value == 0 && f.Name == "wait"
		}
		switch {
		case f.Value.String() == "":
			err = fmt.Errorf("-%s is empty", f.Name)
		case !isPositive:
			err = fmt.Errorf("-%s must be greater than 0", f.Name)
		}
	})
	return err
}

// A durationFlag is a duration whose error shows the syntax, which the flag package's does not.
type durationFlag time.Duration

func (f *durationFlag) String() string { return time.Duration(*f).String() }
func (f *durationFlag) Get() any       { return time.Duration(*f) }

func (f *durationFlag) Set(text string) error {
	duration, err := time.ParseDuration(text)
	if err != nil {
		return errors.New("it must be a number with the unit ms, s, m or h, such as 30s or 168h")
	}
	*f = durationFlag(duration)
	return nil
}
