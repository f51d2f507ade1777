package result

import (
	"cmp"
	"encoding"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"sync"
)

// CheckType returns an error if encoding/json would lose a part of a T.
func CheckType[T any]() error { return inspectType(reflect.TypeFor[T]()).err }

// IsLossless is [CheckType] for a type that is known only at run time.
func IsLossless(t reflect.Type) bool { return inspectType(t).err == nil }

// A typeInfo is the cached analysis of a result type.
type typeInfo struct {
	err          error
	hasInterface bool
}

var typeInfoCache sync.Map // from reflect.Type to typeInfo

func inspectType(t reflect.Type) typeInfo {
	if cached, ok := typeInfoCache.Load(t); ok {
		return cached.(typeInfo)
	}
	var info typeInfo
	seen := map[reflect.Type]bool{}
	if part := findLossyPart(t, seen); part != "" {
		info.err = fmt.Errorf("a result of type %v cannot be replayed: JSON loses %s", t, part)
	}
	for part := range seen {
		info.hasInterface = info.hasInterface || part.Kind() == reflect.Interface
	}
	typeInfoCache.Store(t, info)
	return info
}

// findLossyPart describes a part of t that a JSON round trip loses, or returns "".
func findLossyPart(t reflect.Type, seen map[reflect.Type]bool) string {
	if seen[t] {
		return ""
	}
	seen[t] = true
	if implementsUnmarshaler(t) {
		return findFieldsHiddenByEmbedding(t)
	}
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		return findLossyPart(t.Elem(), seen)
	case reflect.Struct:
		return findLossyField(t, map[string]bool{}, seen)
	case reflect.Interface:
		if t.NumMethod() > 0 {
			return "the interface " + t.String()
		}
	case reflect.Chan, reflect.Func, reflect.Complex64, reflect.Complex128, reflect.UnsafePointer:
		return "the " + t.String()
	}
	return ""
}

// findLossyField is findLossyPart for a struct. names holds the member names that its
// JSON object already has.
func findLossyField(t reflect.Type, names map[string]bool, seen map[reflect.Type]bool) (part string) {
	for f := range t.Fields() {
		tag := f.Tag.Get("json")
		tagName, _, _ := strings.Cut(tag, ",")
		name := cmp.Or(tagName, f.Name)
		inline := f.Anonymous && tagName == "" && dereferenceType(f.Type).Kind() == reflect.Struct
		if inline {
			name = f.Type.String()
		}
		switch {
		case tag == "-":
			continue
		case !f.IsExported() && (!f.Anonymous || f.Type.Kind() != reflect.Struct):
			return fmt.Sprintf("the unexported field %v.%s", t, f.Name)
		case names[name]:
			return fmt.Sprintf("one of two fields named %s, in %v", name, t)
		}
		names[name] = true
		if inline {
			part = findLossyField(dereferenceType(f.Type), names, seen)
		} else {
			part = findLossyPart(f.Type, seen)
		}
		if part != "" {
			break
		}
	}
	return part
}

// findFieldsHiddenByEmbedding detects a type such as struct{ time.Time; ID string },
// which the promoted marshaler encodes as the embedded field alone.
func findFieldsHiddenByEmbedding(t reflect.Type) string {
	if t.Kind() != reflect.Struct || t.NumField() < 2 {
		return ""
	}
	for f := range t.Fields() {
		if f.Anonymous && implementsUnmarshaler(dereferenceType(f.Type)) {
			return fmt.Sprintf("the fields of %v beside the embedded %s", t, f.Name)
		}
	}
	return ""
}

func implementsUnmarshaler(t reflect.Type) bool {
	p := reflect.PointerTo(t)
	return p.Implements(reflect.TypeFor[json.Unmarshaler]()) || p.Implements(reflect.TypeFor[encoding.TextUnmarshaler]())
}

func dereferenceType(t reflect.Type) reflect.Type {
	if t.Kind() == reflect.Pointer {
		return t.Elem()
	}
	return t
}
