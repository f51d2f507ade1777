//go:build unix

package chaos

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testserver"
)

var (
	minKeys = flag.Int("keys", 0, "minimum number of keys per configuration; a positive value also selects every configuration and maximum throughput")
	seed    = flag.Uint64("seed", 1, "random seed for the order, targets and durations of the faults")
)

const (
	clientTimeout = time.Second
	retryTimeout  = 2 * time.Minute // a key without a final response after this long fails the test
)

func TestRequestsRunAtMostOnceUnderFaults(t *testing.T) {
	configs := []serverConfig{
		{Mode: modeRedis}, {Mode: modePostgres, OneTransaction: true}, {Mode: modePostgres, OneTransaction: true, Steps: true},
		{Mode: modeSQLite}, {Mode: modeMySQL, OneTransaction: true}, {Mode: modePostgres, Steps: true, MigrationPhase: beforeMigration},
	}
	if *minKeys > 0 { // a failover takes about 15 seconds
		configs = append(configs, []serverConfig{
			{Mode: modeRedis, Steps: true}, {Mode: modePostgres}, {Mode: modePostgres, Steps: true}, {Mode: modeSentinel},
			{Mode: modeSQLite, Steps: true}, {Mode: modeSQLite, OneTransaction: true}, {Mode: modeSQLite, OneTransaction: true, Steps: true},
			{Mode: modeMySQL}, {Mode: modeMySQL, Steps: true}, {Mode: modeMySQL, OneTransaction: true, Steps: true},
		}...)
	}
	parallelizeShortRun(t)
	for _, cfg := range configs {
		name := string(cfg.Mode)
		if cfg.OneTransaction {
			name += "-one-transaction"
		}
		if cfg.Steps {
			name += "-steps"
		}
		if cfg.MigrationPhase != noMigration {
			name += "-migration"
		}
		t.Run(name, func(t *testing.T) {
			parallelizeShortRun(t)
			if violations := runChaosTest(t, cfg); len(violations) > 0 {
				t.Errorf("seed %d: %d violations:\n%s", *seed, len(violations), strings.Join(violations[:min(len(violations), 20)], "\n"))
			}
		})
	}
}

func TestDisabledOwnerCheckIsDetected(t *testing.T) {
	parallelizeShortRun(t)
	violations := strings.Join(runChaosTest(t, serverConfig{Mode: modeRedis, NoOwnerCheck: true}), "\n")
	t.Logf("%.500s", violations)
	if !strings.Contains(violations, "effects") {
		t.Error("got no duplicate effect, expected the test to detect the disabled owner check")
	}
}

// clusterSlots limits the clusters that run at once. Under the race detector, each needs
// about half a core to recover from a fault within its timeout.
var clusterSlots = make(chan struct{}, runtime.GOMAXPROCS(0))

// parallelizeShortRun marks t as parallel unless -keys is set. A short run has one round of
// faults, few clients and slow handlers.
func parallelizeShortRun(t *testing.T) {
	if *minKeys == 0 {
		t.Parallel()
	}
}

// A testCluster holds the processes of one run, the responses that its clients received, and
// the faults injected so far.
type testCluster struct {
	t             *testing.T
	cfg           serverConfig
	store         *testserver.Process
	proxy         *testserver.FaultProxy
	sentinelGroup *testserver.SentinelGroup // replaces store and proxy in Sentinel mode
	servers       []*testserver.Process
	serverConfigs []serverConfig // of servers, for their next start
	client        *http.Client
	clientCount   int

	keyCount       atomic.Int64
	resentKeyCount int64 // the keys up to this one are not sent again
	mu             sync.Mutex
	responses      map[string][]string

	faultCounts map[string]int
	deployCount int
	downtimes   []downtime
}

// runChaosTest injects faults under load, and returns the violations of the at-most-once
// guarantee.
func runChaosTest(t *testing.T, cfg serverConfig) (violations []string) {
	clusterSlots <- struct{}{}
	t.Cleanup(func() { <-clusterSlots }) // after the processes have stopped
	c := &testCluster{t: t, cfg: cfg, clientCount: 96, responses: map[string][]string{}, faultCounts: map[string]int{}}
	c.cfg.MaxWorkDuration = 4 * time.Millisecond
	if cfg.Mode == modeSQLite && cfg.OneTransaction {
		c.clientCount = 24 // transactions run one at a time, so a larger burst could outlast retryTimeout
	}
	if *minKeys == 0 {
		c.clientCount = 24
		c.cfg.MaxWorkDuration = 400 * time.Millisecond
	}
	c.startProcesses()

	var wg sync.WaitGroup
	var stopped atomic.Bool
	defer wg.Wait() // clients must not outlive the test, even after t.Fatal
	defer stopped.Store(true)
	for range c.clientCount {
		wg.Go(func() {
			for !stopped.Load() {
				c.sendNewKey()
			}
		})
	}
	faults := listFaults(cfg.Mode)
	rng := rand.New(rand.NewPCG(*seed, 0))
	for !stopped.Load() {
		for _, i := range rng.Perm(len(faults)) {
			c.waitForNewKeys(2*c.clientCount + *minKeys/100) // so that the fault affects requests in flight
			c.faultCounts[faults[i].name]++
			faults[i].inject(c, rng)
			if c.keyCount.Load() >= int64(*minKeys*c.deployCount/8) { // spreads the deploys over a long run
				c.advanceMigration()
			}
		}
		stopped.Store(c.keyCount.Load() >= int64(*minKeys) || t.Failed())
	}
	wg.Wait()
	c.resendKeys(c.keyCount.Load())

	for _, server := range c.servers {
		if log := server.Log(); strings.Contains(log, "DATA RACE") || strings.Contains(log, "panic") {
			violations = append(violations, log)
		}
	}
	if cfg.Steps {
		journal := c.readJournal()
		return slices.Concat(violations, c.findOrderViolations(journal, c.responses), c.findCheckoutViolations(journal, c.responses))
	}
	return append(violations, c.findViolations(c.responses)...)
}

// waitForNewKeys waits until the clients have started count more keys, or the test has failed.
func (c *testCluster) waitForNewKeys(count int) {
	target := c.keyCount.Load() + int64(count)
	for c.keyCount.Load() < target && !c.t.Failed() {
		time.Sleep(10 * time.Millisecond)
	}
}

// sendNewKey makes a logical request with a new key, and records its responses.
func (c *testCluster) sendNewKey() {
	key := strconv.FormatInt(c.keyCount.Add(1), 10)
	c.recordResponses(key, c.sendLogicalRequest(key)...)
}

func (c *testCluster) recordResponses(key string, responses ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.responses[key] = append(c.responses[key], responses...)
}

// resendKeys sends the keys up to lastKey once more, unless an earlier call has.
func (c *testCluster) resendKeys(lastKey int64) {
	var wg sync.WaitGroup
	var latestKey atomic.Int64
	latestKey.Store(c.resentKeyCount)
	c.resentKeyCount = lastKey
	for range c.clientCount {
		wg.Go(func() {
			for number := latestKey.Add(1); number <= lastKey; number = latestKey.Add(1) {
				key := strconv.FormatInt(number, 10)
				c.recordResponses(key, c.retryUntilFinal(key))
			}
		})
	}
	wg.Wait()
}

func (c *testCluster) startProcesses() {
	switch c.cfg.Mode {
	case modeSentinel:
		c.sentinelGroup = testserver.StartRedisSentinel(c.t, 2)
		c.cfg.StoreAddr = c.sentinelGroup.Sentinel.Addr
	case modeRedis:
		c.store = testserver.StartRedis(c.t, "appendfsync always")
	case modePostgres:
		c.store = testserver.StartPostgres(c.t, "max_connections=300")
	case modeMySQL:
		c.store = testserver.StartMySQL(c.t)
	case modeSQLite:
		c.cfg.StoreAddr = filepath.Join(c.t.TempDir(), "chaos.db")
	}
	if c.cfg.OneTransaction {
		c.queryStrings(`CREATE TABLE effects (effect text)`)
	}
	if c.store != nil {
		c.proxy = testserver.NewFaultProxy(c.t, c.store.Addr)
		c.cfg.StoreAddr = c.proxy.Addr
	}
	if c.cfg.MigrationPhase != noMigration {
		c.cfg.PreviousStoreAddr = testserver.StartRedis(c.t, "appendfsync always").Addr
	}
	c.cfg.JournalPath = filepath.Join(c.t.TempDir(), "journal")
	c.cfg.ProviderDirectory = c.t.TempDir()
	c.serverConfigs = slices.Repeat([]serverConfig{c.cfg}, 3)
	for i := range c.serverConfigs {
		cfg := &c.serverConfigs[i]
		cfg.Addr = fmt.Sprint("127.0.0.1:", testserver.FindFreePort(c.t))
		c.servers = append(c.servers, testserver.StartProcess(c.t, cfg.Addr, func() *exec.Cmd {
			env, _ := json.Marshal(cfg)
			cmd := exec.Command(os.Args[0])
			cmd.Env = append(os.Environ(), serverEnv+"="+string(env), "GORACE=halt_on_error=1 "+os.Getenv("GORACE"))
			return cmd
		}, func() error {
			conn, err := net.Dial("tcp", cfg.Addr)
			if err == nil {
				conn.Close()
			}
			return err
		}))
	}
	c.client = &http.Client{Timeout: clientTimeout, Transport: &http.Transport{MaxIdleConnsPerHost: 2 * c.clientCount}}
	c.t.Cleanup(c.client.CloseIdleConnections)
}

// sendLogicalRequest returns the final responses for key. One time in four, two clients send
// the key concurrently.
func (c *testCluster) sendLogicalRequest(key string) []string {
	if rand.N(4) > 0 {
		return []string{c.retryUntilFinal(key)}
	}
	duplicateResponse := make(chan string)
	go func() { duplicateResponse <- c.retryUntilFinal(key) }()
	return []string{c.retryUntilFinal(key), <-duplicateResponse}
}

func (c *testCluster) retryUntilFinal(key string) string {
	start := time.Now()
	for backoff := time.Millisecond; ; backoff = min(2*backoff, 200*time.Millisecond) {
		response, final := c.sendAttempt(c.servers[rand.N(len(c.servers))], key)
		if final || c.t.Failed() {
			return response
		}
		if time.Since(start) > retryTimeout {
			c.t.Errorf("key %s: no final response after %v, last response: %s", key, retryTimeout, response)
			return response
		}
		time.Sleep(backoff)
	}
}

const outcomeUnknown = "unknown"

func (c *testCluster) sendAttempt(server *testserver.Process, key string) (response string, final bool) {
	r, _ := http.NewRequest(http.MethodPost, "http://"+server.Addr, strings.NewReader(key))
	r.Header.Set("Idempotency-Key", key)
	resp, err := c.client.Do(r)
	if err != nil {
		return err.Error(), false
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if strings.Contains(string(body), idempotency.ErrOutcomeUnknown.Code) {
		return outcomeUnknown, !c.cfg.OneTransaction // in one-transaction mode a retry resolves an unknown outcome
	}
	return string(body), err == nil && resp.StatusCode != http.StatusInternalServerError && resp.Header.Get("X-Should-Retry") != "true"
}
