package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/internal/storeurl"
)

const defaultStoreURL = "sqlite:idempotency.db"

// options is the parsed command line.
type options struct {
	listenAddress, adminAddress  string
	upstream, authURL            *url.URL
	scopeHeader                  string
	isSingleTenant, rewritesHost bool
	trustedProxies               []netip.Prefix
	authTimeout, shutdownTimeout time.Duration
	location                     storeurl.Config
	config                       idempotency.Config // the fields that need no store or environment
}

func parseOptions(args []string, getenv func(string) string) (*options, error) {
	o := options{authTimeout: 5 * time.Second, shutdownTimeout: 25 * time.Second}
	var text textFlags
	flags := o.defineFlags(&text)
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	if flags.NArg() > 0 {
		return nil, errors.New("every argument must be a flag, as in -upstream http://localhost:3000")
	}
	if err := cmp.Or(checkFlagValues(flags), o.parseTextFlags(&text), o.checkScopeFlags()); err != nil {
		return nil, err
	}
	o.location.URL = cmp.Or(o.location.URL, getenv("IDEMPOTENCY_STORE"), defaultStoreURL)
	o.config.Methods = []string{http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete}
	return &o, o.setServiceName()
}

func (o *options) parseTextFlags(text *textFlags) error {
	var upstreamErr, authErr, dialectErr, proxiesErr error
	o.upstream, upstreamErr = parseHTTPURL("-upstream", text.upstream)
	if upstreamErr == nil && o.upstream.RawQuery != "" {
		upstreamErr = errors.New("-upstream must not have a query")
	}
	if text.authURL != "" {
		o.authURL, authErr = parseHTTPURL("-auth-url", text.authURL)
	}
	o.config.Dialect, dialectErr = parseDialect(text.dialect, text.keyHeader)
	o.trustedProxies, proxiesErr = parseTrustedProxies(text.trustedProxies)
	return cmp.Or(upstreamErr, authErr, dialectErr, proxiesErr)
}

func parseHTTPURL(flagName, text string) (*url.URL, error) {
	parsedURL, err := url.Parse(text)
	if err != nil || parsedURL.Hostname() == "" || parsedURL.Scheme != "http" && parsedURL.Scheme != "https" {
		return nil, fmt.Errorf("set %s to an http or https URL, such as http://localhost:3000", flagName)
	}
	if parsedURL.User != nil {
		return nil, fmt.Errorf("%s must not have a user or password, because it receives the client's credentials", flagName)
	}
	return parsedURL, nil
}

func parseDialect(name, keyHeader string) (dialect idempotency.Dialect, _ error) {
	switch strings.ToLower(name) {
	case "default":
		dialect.WriteError = idempotency.DefaultDialect().WriteError // the authenticator calls it
	case "ietf":
		dialect = idempotency.IETF("")
	case "stripe":
		dialect = idempotency.Stripe()
	default:
		return dialect, errors.New("-dialect must be default, ietf or stripe")
	}
	dialect.KeyHeader = http.CanonicalHeaderKey(keyHeader)
	return dialect, nil
}

func (o *options) checkScopeFlags() error {
	o.scopeHeader = http.CanonicalHeaderKey(o.scopeHeader)
	isSet := []bool{o.authURL != nil, o.scopeHeader != "", o.isSingleTenant}
	switch firstIndex := slices.Index(isSet, true); {
	case firstIndex < 0:
		return errors.New("a replay skips the service's authentication, so identify the caller with -auth-url URL " +
			"or -scope-header NAME, or pass -single-tenant if every client may receive every response")
	case slices.Contains(isSet[firstIndex+1:], true):
		return errors.New("pass only one of -auth-url, -scope-header and -single-tenant")
	case o.scopeHeader == "Authorization" || o.scopeHeader == "Cookie":
		return fmt.Errorf("with -scope-header %s, a refreshed token would run a request twice and a revoked one "+
			"would get its replay: use -auth-url", o.scopeHeader)
	case o.scopeHeader != "" && len(o.trustedProxies) == 0:
		return errors.New("-scope-header requires the gateway's address in -trusted-proxies")
	case o.scopeHeader != "" && !httpguts.ValidHeaderFieldName(o.scopeHeader):
		return errors.New("-scope-header must be a header's name, such as X-User-Id")
	}
	return nil
}

// setServiceName defaults to the upstream's URL where that identifies a service. Among hosts it
// does not: http://localhost:3000 may be two services, and one service may have two URLs.
func (o *options) setServiceName() error {
	if o.config.ServiceName == "" && isRemoteStore(o.location.URL) {
		return errors.New("a store on another host requires -service NAME, so that no service replays another's " +
			"responses: use the same name, such as orders, on all replicas of this one")
	}
	o.config.ServiceName = cmp.Or(o.config.ServiceName, strings.TrimSuffix(o.upstream.String(), "/"))
	return nil
}
