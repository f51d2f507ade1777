package conformance_test

import (
	"encoding/base64"
	"encoding/json"
	"encoding/xml"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"unicode"

	"github.com/google/go-cmp/cmp"

	"github.com/idempotency/idempotency/conformance"
)

func renderAllFormats(t *testing.T, report *conformance.Report) map[string]string {
	t.Helper()
	var asJSON, asJUnit, asMarkdown strings.Builder
	if err := report.WriteJSON(&asJSON); err != nil {
		t.Fatal(err)
	}
	if err := report.WriteJUnit(&asJUnit); err != nil {
		t.Fatal(err)
	}
	if err := report.WriteMarkdown(&asMarkdown); err != nil {
		t.Fatal(err)
	}
	return map[string]string{"markdown": asMarkdown.String(), "text": report.String(), "json": asJSON.String(), "junit": asJUnit.String()}
}

// newEchoServer returns a server whose response to a mismatch contains text. That response
// fails the check, so the report includes it.
func newEchoServer(text func(*http.Request) string) http.Handler {
	return modifyResponses(newFakeAPI(ietf, "responds 418 to mismatch"), func(w *httptest.ResponseRecorder, r *http.Request) {
		if w.Code == http.StatusTeapot {
			w.Header().Set("Set-Cookie", "sid=cookie-from-server")
			w.Body.WriteString(text(r))
		}
	})
}

func TestFailureShowsTheRuleItsSourceAndTheExchange(t *testing.T) {
	report := runChecker(t, newConfig(ietf), newEchoServer(func(*http.Request) string { return "custom error text" }))
	r := findResult(t, report, "mismatch")
	for _, expected := range []string{
		r.Expect, r.Source, r.Section, "(SHOULD)", "got 418 I'm a teapot, expected 422",
		"> POST http://api.test/payments\n", "> Authorization: [redacted]\n", `> {"amount":2,`, "< 418", "custom error text",
		"FAIL under the ietf profile",
	} {
		if !strings.Contains(report.Summary(), expected) {
			t.Errorf("expected %q in the summary, got:\n%s", expected, report.Summary())
		}
	}
}

func TestNoOutputContainsACredential(t *testing.T) {
	basic := base64.StdEncoding.EncodeToString([]byte("someone:basic/password"))
	secrets := []string{"first-secret", basic, "basic/password", `basic\/password`, "url-password", "query-secret", "cookie-value", "pin7", "cookie-from-server", "generated-secret", "hunter2"}
	cfg := newConfig(ietf, func(c *conformance.Config) {
		c.URL = "http://me:url-password@api.test/payments?api_key=query-secret"
		c.Header.Set("Proxy-Authorization", "Basic "+basic)
		c.Header.Set("Cookie", "a=b; sid=cookie-value")
		c.Header.Set("X-Pin", "pin7")
		c.Body = `{"amount":1,"password":"hunter2"}`
	})
	echo := func(r *http.Request) string {
		return fmt.Sprint(`{"client_secret": "generated-secret"} `, secrets[:7], r.URL, " end of echo")
	}

	texts := renderAllFormats(t, runChecker(t, cfg, newEchoServer(echo)))
	_, err := runCheckerWithError(t, cfg, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { http.Error(w, echo(r), http.StatusUnauthorized) }))
	texts["error"] = fmt.Sprint(err)
	for format, text := range texts {
		if !strings.Contains(text, "end of echo") {
			t.Errorf("%s: expected the response body, got:\n%s", format, text)
		}
		for _, secret := range secrets {
			if strings.Contains(text, secret) {
				t.Errorf("%s: got %q, expected it to be redacted", format, secret)
			}
		}
	}
}

func TestCredentialsInSecondURLsAndFormPartsAreRedacted(t *testing.T) {
	cfg := newConfig(ietf, withUpload, func(c *conformance.Config) {
		c.OtherURL = "/refunds?token=other-secret"
		c.ReplicaURL = "http://me:replica-secret@replica.test"
		c.Body = strings.Replace(c.Body, "--B--", "--B\r\nContent-Disposition: form-data; name=\"password\"\r\n\r\nhunter2\r\n--B--", 1)
	})
	text := runChecker(t, cfg, newEchoServer(func(*http.Request) string { return "other-secret replica-secret end of echo" })).String()
	if !strings.Contains(text, "end of echo") || !strings.Contains(text, `name="password"`) {
		t.Errorf("expected the exchange in the report, got:\n%s", text)
	}
	for _, secret := range []string{"other-secret", "replica-secret", "hunter2"} {
		if strings.Contains(text, secret) {
			t.Errorf("got %q in the report, expected it to be redacted", secret)
		}
	}
}

func TestCredentialsInAPayloadAreRedacted(t *testing.T) {
	withPayload := func(body string) configOption { return func(c *conformance.Config) { c.Body = body } }
	withPart := func(name string) configOption {
		return combineOptions(withUpload, replaceInBodies("--B--", "--B\r\nContent-Disposition: form-data; name=\""+name+"\"\r\n\r\nsk_hunter2\r\n--B--"))
	}
	tests := map[string]struct {
		option configOption
		echo   string
	}{
		"nested in a form":      {withPayload("user[password]=hunter2&card%5Btoken%5D=hunter2&tokens[0]=hunter2"), ""},
		"nested in an upload":   {withPart("user[password]"), ""},
		"echoed from JSON":      {withPayload(`{"api_key":"sk_hunter2"}`), "no such key: sk_hunter2"},
		"echoed from a form":    {withPayload("a=1&token=sk%2Fhunter2"), "no such key: sk/hunter2"},
		"echoed from an upload": {withPart("token"), "no such key: sk_hunter2"},
	}
	for name, tt := range tests {
		text := runChecker(t, newConfig(ietf, tt.option), newEchoServer(func(*http.Request) string { return tt.echo + " end of echo" })).String()
		if strings.Contains(text, "hunter2") || !strings.Contains(text, "end of echo") {
			t.Errorf("%s: expected the response with the credential redacted, got:\n%s", name, text)
		}
	}
}

type junitSuite struct {
	Tests    int `xml:"tests,attr"`
	Failures int `xml:"failures,attr"`
	Errors   int `xml:"errors,attr"`
	Skipped  int `xml:"skipped,attr"`
	Cases    []struct {
		Name    string  `xml:"name,attr"`
		Failure *string `xml:"failure"`
		Error   *string `xml:"error"`
		Skipped *string `xml:"skipped"`
	} `xml:"testcase"`
}

func parseJUnit(t *testing.T, report *conformance.Report) (suite junitSuite) {
	t.Helper()
	if err := xml.Unmarshal([]byte(renderAllFormats(t, report)["junit"]), &suite); err != nil {
		t.Fatal(err)
	}
	return suite
}

func TestServerTextCannotInjectEscapesRowsOrXML(t *testing.T) {
	t.Parallel()
	const injection = "\x1b[2J\x1b]0;title\a\r\x00\x9b\u009b\u202e\nPASS forged\n]]></failure><testcase name=\"forged\"/>"
	report := runChecker(t, newConfig(ietf), newEchoServer(func(*http.Request) string { return injection + strings.Repeat("x", 1<<17) }))
	for format, text := range renderAllFormats(t, report) {
		if strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
			t.Errorf("%s: got %q, expected no control characters", format, text)
		}
		if !strings.Contains(text, "PASS forged") || strings.Contains(text, "\nPASS forged") {
			t.Errorf("%s must contain the server's line, but only with a prefix; got:\n%s", format, text)
		}
		if len(text) > 1<<16 {
			t.Errorf("%s: got %d bytes, expected at most 64 KiB", format, len(text))
		}
	}
	if got := len(parseJUnit(t, report).Cases); got != len(report.Results) {
		t.Errorf("got %d JUnit test cases, expected %d", got, len(report.Results))
	}
}

func TestJUnitShowsEachResultThatPreventsAPassAsAFailureOrAnError(t *testing.T) {
	cfg := newConfig(ietf, func(c *conformance.Config) { c.Accept = []string{"other-query"} })
	report := runChecker(t, cfg, newFakeAPI(ietf, "responds 418 to mismatch", "accepts any key", "rolls back on a disconnect"))
	suite := parseJUnit(t, report)
	var failed, errored, skipped []string
	for _, c := range suite.Cases {
		if c.Failure != nil {
			failed = append(failed, c.Name)
		}
		if c.Error != nil {
			errored = append(errored, c.Name)
		}
		if c.Skipped != nil {
			skipped = append(skipped, c.Name)
		}
	}
	expected := [][]string{
		{"mismatch"},
		{"disconnect"},
		{"other-query", "other-path", "new-boundary", "replicas", "stream-disconnect", "failure-effect", "missing-key", "malformed-key", "documentation-link"},
	}
	if diff := cmp.Diff(expected, [][]string{failed, errored, skipped}); diff != "" {
		t.Error(diff)
	}
	if suite.Tests != len(suite.Cases) || suite.Failures != len(failed) || suite.Errors != len(errored) || suite.Skipped != len(skipped) {
		t.Errorf("got %+v, expected totals that match the test cases", suite)
	}
}

func TestEveryFormatHasTheVersionAndTheTime(t *testing.T) {
	report := runChecker(t, newConfig(ietf), newFakeAPI(ietf))
	if report.Version == "" || !report.FinishedAt.After(report.StartedAt) {
		t.Errorf("got version %q and the interval %v to %v, expected a version and a positive interval", report.Version, report.StartedAt, report.FinishedAt)
	}
	for format, text := range renderAllFormats(t, report) {
		for _, expected := range []string{conformance.Version(), "2000-01-01T00:00:00Z"} { // the start of the fake clock
			if !strings.Contains(text, expected) {
				t.Errorf("%s: expected %q in:\n%s", format, expected, text)
			}
		}
	}
}

func TestMarkdownRendersServerTextAsText(t *testing.T) {
	const injection = "a|b <img src=x> [c](d) `e`"
	server := modifyResponses(newFakeAPI(ietf), func(w *httptest.ResponseRecorder, _ *http.Request) {
		if w.Header().Get("Original-Request") != "" {
			w.Header().Set("Location", injection)
			w.Body.Reset()
			w.Body.WriteString(`{"a":1}` + "\n```\n# forged")
			w.Header().Set("Content-Type", "text/plain")
		} else if w.Code == http.StatusCreated {
			w.Body.Reset()
		}
	})
	report := runChecker(t, newConfig(ietf, withCountURLOnly), server)
	text := renderAllFormats(t, report)["markdown"]
	for _, expected := range []string{
		"# POST http://api.test/payments\n\n**FAIL under the ietf profile",
		`| FAIL | replay | SHOULD | §2.6 | the retry's response has Location "a\|b \<img src=x\> \[c\](d) \` + "`e",
		"## Untested\n\n| Check | Requires |\n|---|---|\n| other-path | Config.OtherURL |\n",
		"## FAIL: replay\n\n```text\nExpected: ", "\n< ```\n< # forged\n```\n",
	} {
		if !strings.Contains(text, expected) {
			t.Errorf("expected %q in:\n%s", expected, text)
		}
	}
}

func TestJSONContainsTheCompleteReportAndItsVerdict(t *testing.T) {
	report := runChecker(t, newConfig(ietf), newFakeAPI(ietf, "has no lock"))
	var got struct {
		Verdict conformance.Verdict
		conformance.Report
	}
	if err := json.Unmarshal([]byte(renderAllFormats(t, report)["json"]), &got); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(*report, got.Report); diff != "" || got.Verdict != conformance.Fail {
		t.Errorf("got verdict %q, expected fail; report diff:\n%s", got.Verdict, diff)
	}
}
