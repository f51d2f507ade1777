package httprequest

import (
	"io"
	"reflect"
	"strings"
)

// maxBodyWrappers limits the depth to which hasReceivedContent searches.
const maxBodyWrappers = 8

// hasReceivedContent reports whether body, which has been read to its end, wraps a reader of
// net/http that received at least one byte of content. No exported method distinguishes a
// consumed body from an empty one, so it inspects net/http's unexported fields.
func hasReceivedContent(body reflect.Value, depth int) bool {
	body = reflect.Indirect(body)
	if body.Kind() != reflect.Struct || depth > maxBodyWrappers {
		return false
	}
	var evidence reflect.Value
	switch name, packagePath := body.Type().Name(), body.Type().PkgPath(); {
	case name == "chunkedReader" && packagePath == "net/http/internal":
		evidence = findField(body, "buf") // the line end after the last chunk that had data
	case name == "requestBody" && strings.HasSuffix(packagePath, "/http2"):
		evidence = findField(findField(body, "stream"), "bodyBytes")
	}
	if evidence.IsValid() {
		return !evidence.IsZero()
	}
	for field, value := range body.Fields() {
		isReader := field.Type.Kind() == reflect.Interface && field.Type.Implements(reflect.TypeFor[io.Reader]())
		if isReader && hasReceivedContent(value.Elem(), depth+1) {
			return true
		}
	}
	return false
}

// findField returns the named field of a struct or a pointer to one, or the zero Value.
func findField(value reflect.Value, name string) reflect.Value {
	value = reflect.Indirect(value)
	if value.Kind() != reflect.Struct {
		return reflect.Value{}
	}
	return value.FieldByName(name)
}
