package idemproxy

import (
	"io"
	"net/http"
	"net/textproto"
)

// deletePrivateHeaders deletes the fields that a service addresses to the proxy.
func deletePrivateHeaders(header http.Header) {
	delete(header, effectHeader)
	delete(header, "Idempotency-Scope")
}

func filterInterimResponse(_ int, header textproto.MIMEHeader) error {
	deletePrivateHeaders(http.Header(header))
	return nil
}

// filterResponse removes the private fields from the header and the trailers of response.
func filterResponse(response *http.Response) {
	deletePrivateHeaders(response.Header)
	deletePrivateHeaders(response.Trailer)
	if response.StatusCode != http.StatusSwitchingProtocols { // that body must stay writable
		response.Body = &filteredBody{response.Body, response}
	}
}

// A filteredBody removes the private trailers, which ReverseProxy copies after Close.
type filteredBody struct {
	io.ReadCloser
	response *http.Response
}

func (b *filteredBody) Close() error {
	defer func() { deletePrivateHeaders(b.response.Trailer) }()
	return b.ReadCloser.Close()
}
