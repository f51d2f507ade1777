package idemproxy

import (
	"bytes"
	"io"
	"maps"
	"net/http"
	"net/http/httptrace"
	"slices"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency/internal/engine"
)

// standardKeyHeaders are those that a service may honor whatever the dialect is. They
// also make http.Transport treat a request as safe to resend.
var standardKeyHeaders = []string{"Idempotency-Key", "X-Idempotency-Key"}

// maxInlineBodyBytes is the size of http.Transport's default write buffer.
const maxInlineBodyBytes = 4 << 10

// copyRequest returns a copy of r with trace, whose header fields can be set and deleted.
func copyRequest(r *http.Request, trace *httptrace.ClientTrace) *http.Request {
	trace.Got1xxResponse = filterInterimResponse // runs before ReverseProxy's hook
	outbound := r.WithContext(httptrace.WithClientTrace(r.Context(), trace))
	outbound.Header = maps.Clone(r.Header)
	return outbound
}

// replaceKeyHeaders sets each key header that r has, or else Idempotency-Key, to
// downstreamKey. It returns the names of those headers.
func replaceKeyHeaders(r *http.Request, downstreamKey string) []string {
	names := slices.Clone(standardKeyHeaders)
	if descriptor, ok := engine.RunFromContext(r.Context()).Descriptor.(interface{ KeyHeader() string }); ok {
		names = append(names, descriptor.KeyHeader())
	}
	names = slices.DeleteFunc(names, func(name string) bool { return len(r.Header[name]) == 0 })
	if len(names) == 0 {
		names = standardKeyHeaders[:1]
	}
	for _, name := range names {
		if strings.HasPrefix(r.Header.Get(name), `"`) { // the service may require a structured field string
			r.Header.Set(name, strconv.Quote(downstreamKey))
		} else {
			r.Header.Set(name, downstreamKey)
		}
	}
	return names
}

// restoreEchoedKeys gives the client its own key where the service has echoed downstreamKey.
func restoreEchoedKeys(responseHeader, requestHeader http.Header, names []string, downstreamKey string) {
	for _, name := range names {
		if strings.Trim(responseHeader.Get(name), `"`) == downstreamKey {
			responseHeader[name] = requestHeader[name]
		}
	}
}

// preventResend modifies r so that http.Transport does not resend it when a reused HTTP/1
// connection breaks. The transport resends only a request whose body is absent or
// rewindable, and whose method or key header marks it as idempotent.
func preventResend(r *http.Request) {
	r.GetBody = nil
	if r.Body != nil && r.Body != http.NoBody {
		return
	}
	switch r.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		// The transport treats this as a body, and sends none.
		r.Body = io.NopCloser(http.NoBody)
		r.TransferEncoding = []string{"identity"}
	default:
		hideKeyHeaders(r.Header) // such a body would remove a POST's Content-Length
	}
}

// hideKeyHeaders changes the names of the key headers to lower case, in which http.Transport
// does not take them for a permission to resend.
func hideKeyHeaders(header http.Header) {
	for _, name := range standardKeyHeaders {
		if values, exists := header[name]; exists {
			delete(header, name)
			header[strings.ToLower(name)] = values
		}
	}
}

// inlineSmallBody replaces a small body of r with a *bytes.Reader. http.Transport sends that
// in the same write as the header, whereas it flushes the header before it reads any other body.
func inlineSmallBody(r *http.Request) error {
	if r.ContentLength <= 0 || r.ContentLength > maxInlineBodyBytes {
		return nil
	}
	defer r.Body.Close()
	content, err := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(content))
	return err
}

// removeH2CUpgrade removes an offer to switch to HTTP/2, which Java's HttpClient makes by default. If the
// service accepted it, the connection would become a tunnel whose requests bypass the middleware.
func removeH2CUpgrade(header http.Header) {
	if strings.Contains(strings.ToLower(header.Get("Upgrade")), "h2c") {
		header.Del("Upgrade")
		header.Del("Connection")
	}
}
