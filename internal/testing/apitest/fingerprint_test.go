package apitest

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/idempotency/idempotency"
	. "github.com/idempotency/idempotency/internal/testing/ruletest" //nolint:revive // nearly every line uses these fixtures
)

func newBodySpecs(contentType string, bodies ...string) (group []requestSpec) {
	for _, body := range bodies {
		group = append(group, requestSpec{contentType: contentType, body: body})
	}
	return group
}

func newTargetSpecs(targets ...string) (group []requestSpec) {
	for _, target := range targets {
		group = append(group, requestSpec{target: target})
	}
	return group
}

// expectEquivalenceClasses checks that two requests have the same fingerprint if and only if
// they are in the same group.
func expectEquivalenceClasses(t *testing.T, f idempotency.Fingerprint, groups ...[]requestSpec) {
	t.Helper()
	s := newTestService(t, config{Fingerprint: f}, nil)
	for i, group := range groups {
		key := fmt.Sprint(i)
		Serve(s, group[0].newRequest(key)).Expect(t, "201")
		for j, otherGroup := range groups {
			for _, other := range otherGroup {
				expected := Conflict
				if i == j {
					expected = "201 replay"
				}
				if got := Serve(s, other.newRequest(key)); got.String() != expected {
					t.Errorf("%.100q and then %.100q: got %v, expected %s", group[0], other, got, expected)
				}
			}
		}
	}
}

func TestFingerprintComparesCanonicalForms(t *testing.T) {
	t.Parallel()
	jsonSpecs := func(bodies ...string) []requestSpec { return newBodySpecs(jsonType, bodies...) }
	multipartSpecs := func(pairs ...string) []requestSpec {
		return newBodySpecs(multipartType, buildMultipartBody("b", pairs...))
	}
	const object = `{"b":{"d":[1,2],"c":"é"},"a":null}`
	expectEquivalenceClasses(t, idempotency.Fingerprint{},
		append(jsonSpecs(`{"a":null,"b":{"c":"\u00e9","d":[1.0,20e-1]}}`, "\ufeff"+object, "\r\n\t"+object+" \r\n"),
			requestSpec{contentType: "Application/JSON ; charset=utf-8", body: object}, requestSpec{contentType: "application/vnd.api+JSON", body: object},
			requestSpec{body: object}, requestSpec{contentType: "text/plain;charset=UTF-8", body: object}, requestSpec{contentType: formType, body: " " + object}),
		newBodySpecs("application/octet-stream", object), newBodySpecs("application/octet-stream", object+" "),
		jsonSpecs(`{"b":{"d":[2,1],"c":"é"},"a":null}`), jsonSpecs(`{"b":{"d":[1,2],"c":"é"}}`), jsonSpecs(`{"b":{"d":[1,2],"c":"e\u0301"},"a":null}`),
		jsonSpecs("1", "1.0", "1e0", "0.001E+3", "100e-2"), jsonSpecs(`"1"`), jsonSpecs("-1"), jsonSpecs("10"), jsonSpecs("0", "-0", "0e99", "-0.00"),
		newBodySpecs("text/plain", "1"), newBodySpecs("text/plain", "1.0"),
		jsonSpecs("9007199254740993"), jsonSpecs("9007199254740992"), jsonSpecs("0.1"), jsonSpecs("0.10000000000000001"),
		jsonSpecs("1e1000000000000000000", "10e999999999999999999"), jsonSpecs("1e1000000000000000001"), jsonSpecs("1e-1000000000000000000", "0.1e-999999999999999999"),
		jsonSpecs(`{"a":1,"a":2}`), jsonSpecs(`{"a":2,"a":1}`), jsonSpecs(`{"a":1, "a":2}`), jsonSpecs(`{"a":2}`), jsonSpecs(`{"a":2} {}`),
		jsonSpecs("\"\xff\""), jsonSpecs("\"\xfe\""), jsonSpecs(`"\ud800"`), jsonSpecs(`"\ud801"`), jsonSpecs(`"\ufffd"`), jsonSpecs(`["a","b"]`), jsonSpecs(`["ab"]`), jsonSpecs(`[1,11]`), jsonSpecs(`[11,1]`),

		append(newTargetSpecs("/", "/?", "http://other.example/", "http://other.example"), jsonSpecs("")...),
		[]requestSpec{{method: http.MethodPut}}, newTargetSpecs("/a"), newTargetSpecs("/A"), newTargetSpecs("/a/"), newTargetSpecs("/a/b"),
		newTargetSpecs("/a%2Fb~", "/%61%2fb%7e"), newTargetSpecs("/a%3Fx=1"), newTargetSpecs("/a?x=1"),
		newTargetSpecs("/?a=1&b=x+y&a=2", "/?b=x%20y&%61=1&a=2&"), newTargetSpecs("/?a=2&b=x+y&a=1"), newTargetSpecs("/?a=1%26b%3Dx+y&a=2"),
		newTargetSpecs("/?a"), newTargetSpecs("/?a="), newTargetSpecs("/?a=%zz&b=1"), newTargetSpecs("/?b=1&a=%zz"), newTargetSpecs("/?b=1"), newTargetSpecs("/?a=1;b=2"), newTargetSpecs("/?a=1%3Bb=2"),
		newBodySpecs(formType, "a=1&b=x+y&a=2", "b=x%20y&a=1&a=2"), newBodySpecs(formType, "a=2&b=x+y&a=1"), newBodySpecs(formType, "{a"),
		newBodySpecs(formType, `{"q":"a+b"}{}`), newBodySpecs(formType, `{"q":"a b"}{}`),

		append(multipartSpecs("a", "1", "b; filename=f", "2", "a", "3"), newBodySpecs(`Multipart/Form-Data; boundary="c"`,
			buildMultipartBody("c", "\"b\";filename=\"f\"\r\nContent-Length: 1", "2", "a", "1", "a", "3"))...),
		multipartSpecs("a", "3", "b; filename=f", "2", "a", "1"), multipartSpecs("a", "1", "b; filename=dir_f", "2", "a", "3"),
		multipartSpecs("a", "1"), multipartSpecs("b", "1"), multipartSpecs("a", "1 "), multipartSpecs("a; filename=\"\"", "1"),
		multipartSpecs("a; filename*=iso-8859-1''f", "1"), multipartSpecs("a; filename*=iso-8859-1''g", "1"),
		multipartSpecs("a; filename=f; filename*=utf-8''h", "1"), multipartSpecs("a; filename=g; filename*=utf-8''h", "1"),
		multipartSpecs("a; filename=\"x/f\"", "1"), multipartSpecs("a; filename=\"y/f\"", "1"),
		append(multipartSpecs("a\r\nContent-Type: text/csv; charset=x", "1"), multipartSpecs("a\r\ncontent-type: Text/CSV;charset=x", "1")...),
		multipartSpecs("a\r\nContent-Transfer-Encoding: base64", "1"),
		newBodySpecs(multipartType, strings.Replace(buildMultipartBody("b", "a", "1"), "--b--", "--b\r\nCut: off", 1)),
	)
}

func TestFingerprintComparesBytesBeyondParsingLimits(t *testing.T) {
	t.Parallel()
	nestInArrays := func(depth int, value string) string {
		return strings.Repeat("[", depth) + value + strings.Repeat("]", depth)
	}
	padToSize := func(size int, value string) string { return value + strings.Repeat(" ", size-len(value)) }
	expectEquivalenceClasses(t, idempotency.Fingerprint{},
		newBodySpecs(jsonType, nestInArrays(10_000, "1"), nestInArrays(10_000, "1.0")), newBodySpecs(jsonType, nestInArrays(10_001, "1")), newBodySpecs(jsonType, nestInArrays(10_001, "1.0")))
	expectEquivalenceClasses(t, idempotency.Fingerprint{}, newBodySpecs(jsonType, "1", padToSize(16<<20, "1")), newBodySpecs(jsonType, padToSize(16<<20+1, "1")))
	expectEquivalenceClasses(t, idempotency.Fingerprint{}, newBodySpecs("", "[1]", padToSize(2<<20, "[1]"), padToSize(2<<20, "")+"[1]"))
	pairs := strings.Repeat("a&", 99_999)
	expectEquivalenceClasses(t, idempotency.Fingerprint{},
		newBodySpecs(formType, pairs+"b", "b&"+pairs), newBodySpecs(formType, pairs+"a&b"), newBodySpecs(formType, "b&a&"+pairs))
}

func TestFingerprintUsesOriginalRequestPath(t *testing.T) {
	s := newTestService(t, config{}, nil)
	first := Serve(http.StripPrefix("/v1", s), requestSpec{target: "/v1/x?a=1"}.newRequest("k")).Expect(t, "201")
	Serve(http.StripPrefix("/v2", s), requestSpec{target: "/v2/x?a=1"}.newRequest("k")).Expect(t, Conflict)

	for url, expected := range map[string]string{"http://host/v1/x?a=1": "201 replay", "http://host/v1/x?a=2": Conflict} {
		clientRequest, _ := http.NewRequest(http.MethodPost, url, nil) // a client request has no RequestURI, and this one has a nil Body
		clientRequest.Header.Set("Idempotency-Key", "k")
		Serve(s, clientRequest).Expect(t, expected)
	}
	Serve(s, requestSpec{target: "/v1/x?a=1"}.newRequest("k")).ExpectReplayOf(t, first)
}

func TestFingerprintOptionsSelectComparedParts(t *testing.T) {
	jsonSpecs := func(bodies ...string) []requestSpec { return newBodySpecs(jsonType, bodies...) }
	expectEquivalenceClasses(t, idempotency.Fingerprint{}, []requestSpec{{version: "1"}, {version: "2"}})
	expectEquivalenceClasses(t, idempotency.Fingerprint{Headers: []string{"version"}}, []requestSpec{{version: "1"}}, []requestSpec{{version: "2"}}, []requestSpec{{}})
	expectEquivalenceClasses(t, idempotency.Fingerprint{Headers: []string{"host"}}, newTargetSpecs("http://a.example/", "http://A.example/"), newTargetSpecs("http://b.example/"))
	expectEquivalenceClasses(t, idempotency.Fingerprint{OmitFields: []string{"at", "items.at", "meta.x", "meta"}},
		jsonSpecs(`{"items":[{"n":1,"at":1}]}`, `{"at":[2],"meta":{"y":1},"items":[{"at":3,"n":1}]}`, `{"items":[{"n":1}]}`),
		jsonSpecs(`{"items":[{"n":2,"at":1}]}`), jsonSpecs(`{"other":{"at":1}}`), jsonSpecs(`{"other":{"at":2}}`), jsonSpecs(`{}`, `{"at":1}`))
	expectEquivalenceClasses(t, idempotency.Fingerprint{ExactBytes: true}, jsonSpecs("{}"), jsonSpecs("{ }"), newTargetSpecs("/?a&b"), newTargetSpecs("/?b&a"), newTargetSpecs("/~"), newTargetSpecs("/%7e"))
	expectEquivalenceClasses(t, idempotency.Fingerprint{None: true}, append(jsonSpecs("1", "2"), newTargetSpecs("/other")...))
	expectEquivalenceClasses(t, idempotency.Fingerprint{Func: func(w io.Writer, r *http.Request) error {
		var order struct{ Amount json.Number }
		err := json.NewDecoder(r.Body).Decode(&order)
		_, _ = io.WriteString(w, string(order.Amount))
		return err
	}}, jsonSpecs(`{"amount":1}`, `{"amount":1,"note":"x"}`), jsonSpecs(`{"amount":2}`), jsonSpecs("bad"), jsonSpecs("worse"), []requestSpec{{target: "/refund", body: `{"amount":1}`}})
}

func TestOmitParamsAppliesToQueryFormAndMultipart(t *testing.T) {
	s := newTestService(t, config{Fingerprint: idempotency.Fingerprint{OmitParams: []string{"sent at"}, OmitFields: []string{"n"}}}, nil)
	for name, newSpec := range map[string]func(timestamp, n string) requestSpec{
		"query": func(timestamp, n string) requestSpec {
			return requestSpec{target: "/?sent+at=" + timestamp + "&n=" + n}
		},
		"form": func(timestamp, n string) requestSpec {
			return requestSpec{contentType: formType, body: "n=" + n + "&sent%20at=" + timestamp}
		},
		"parts": func(timestamp, n string) requestSpec {
			return requestSpec{contentType: multipartType, body: buildMultipartBody("b", `"sent at"`, timestamp, "n", n)}
		},
	} {
		first := Serve(s, newSpec("1", "1").newRequest(name)).Expect(t, "201")
		Serve(s, newSpec("2", "1").newRequest(name)).ExpectReplayOf(t, first)
		Serve(s, newSpec("1", "2").newRequest(name)).Expect(t, Conflict)
	}
}

func TestOrderOfArrayParametersIsCompared(t *testing.T) {
	encodings := map[string]func(pairs string) requestSpec{
		"query": func(pairs string) requestSpec { return requestSpec{target: "/?" + pairs} },
		"body":  func(pairs string) requestSpec { return requestSpec{contentType: formType, body: pairs} },
		"multipart body": func(pairs string) requestSpec {
			var fields []string
			for pair := range strings.SplitSeq(pairs, "&") {
				name, value, _ := strings.Cut(pair, "=")
				name, _ = url.QueryUnescape(name)
				fields = append(fields, `"`+name+`"`, value)
			}
			return requestSpec{contentType: multipartType, body: buildMultipartBody("b", fields...)}
		},
	}
	for _, test := range []struct{ first, second, expected string }{
		{"items[][sku]=a&items[][n]=5&items[][sku]=b", "items[][sku]=a&items[][sku]=b&items[][n]=5", Conflict},
		{"o[items][][sku]=a&o[items][][n]=5", "o[items][][n]=5&o[items][][sku]=a", Conflict},
		{"ids[]=1&ids[0]=2", "ids[0]=2&ids[]=1", Conflict},
		{"items[][sku]=a&items[][n]=5", "items%5B%5D%5Bsku%5D=a&items%5b%5d[n]=5", "201 replay"},
		{"items[][sku]=a&items[][n]=5&to=x", "items[][sku]=a&to=x&items[][n]=5", "201 replay"},
		{"a[]=1&b[]=2&a[]=3", "b[]=2&a[]=1&a[]=3", "201 replay"},
		{"user[name]=x&user[tags][]=a", "user[tags][]=a&user[name]=x", "201 replay"},
		{"items[0][sku]=a&items[0][n]=5", "items[0][n]=5&items[0][sku]=a", "201 replay"},
	} {
		for part, encode := range encodings {
			for _, merged := range []bool{false, true} {
				s := newTestService(t, config{Merge: func(*http.Request) bool { return true }}, nil)
				send := func(pairs string) Response {
					r := encode(pairs).newRequest("k")
					if merged {
						r.Header.Del("Idempotency-Key")
					}
					return Serve(s, r)
				}
				first := send(test.first).Expect(t, "201")
				got := send(test.second)
				if got.String() != test.expected || test.expected == Conflict && !strings.Contains(got.Body, strings.TrimPrefix(part, "multipart ")+" differs") {
					t.Errorf("%s, merged %v, %+v: got %v %s", part, merged, test, got, got.Body)
				}
				send(test.first).ExpectReplayOf(t, first)
			}
		}
	}
}
