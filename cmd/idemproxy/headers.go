package main

import (
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// authScopeHeader has the scope in a response of -auth-url.
const authScopeHeader = "Idempotency-Scope"

var hopByHopHeaders = []string{"Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection", "Te", "Upgrade"}

// isGatewayHeader reports whether only a trusted proxy may set the header with canonicalName.
func (o *options) isGatewayHeader(canonicalName string) bool {
	return canonicalName == o.scopeHeader || canonicalName == "Forwarded" || canonicalName == "X-Real-Ip" ||
		strings.HasPrefix(canonicalName, "X-Forwarded-")
}

// removeUntrustedHeaders deletes the headers with which a client could claim a scope or an
// address. That includes their spellings with underscores, which CGI, WSGI and Rack read as
// the same name, and which a gateway does not replace.
func (o *options) removeUntrustedHeaders(r *http.Request) {
	isTrusted := isTrustedPeer(r, o.trustedProxies)
	maps.DeleteFunc(r.Header, func(name string, _ []string) bool {
		switch normalizedName := normalizeHeaderName(name); {
		case name == o.scopeHeader:
			return !isTrusted
		case normalizedName == authScopeHeader || normalizedName == normalizeHeaderName(o.scopeHeader):
			return true
		default:
			return o.isGatewayHeader(normalizedName) && (name != normalizedName || !isTrusted)
		}
	})
}

// normalizeHeaderName replaces the underscores of a canonical name with hyphens.
func normalizeHeaderName(name string) string {
	if !strings.Contains(name, "_") {
		return name
	}
	return http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-"))
}

func isTrustedPeer(r *http.Request, trustedProxies []netip.Prefix) bool {
	peer, _ := netip.ParseAddrPort(r.RemoteAddr) // no prefix contains the zero address
	return slices.ContainsFunc(trustedProxies, func(prefix netip.Prefix) bool { return prefix.Contains(peer.Addr()) })
}

// copyGatewayHeaders restores a trusted proxy's headers, which ReverseProxy replaces, and which a
// client could remove by naming them in Connection. It appends no address, so a service that
// counts the hops in X-Forwarded-For needs no change.
func (o *options) copyGatewayHeaders(dst, src http.Header) {
	for name, values := range src {
		if o.isGatewayHeader(name) {
			dst[name] = values
		}
	}
}

// copyEndToEndHeaders copies the fields of src that do not describe its connection.
func copyEndToEndHeaders(dst, src http.Header) {
	for name, values := range src {
		if !slices.Contains(hopByHopHeaders, name) && !httpguts.HeaderValuesContainsToken(src["Connection"], name) {
			dst[name] = values
		}
	}
}

// getSingleValue returns "" for a repeated header, because one of its values may be the client's.
func getSingleValue(header http.Header, canonicalName string) string {
	if values := header[canonicalName]; len(values) == 1 {
		return values[0]
	}
	return ""
}
