package apitest

import (
	"context"
	"iter"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
	. "github.com/idempotency/idempotency/internal/testing/ruletest" //nolint:revive // nearly every line uses these fixtures
	"github.com/idempotency/idempotency/store"
)

// An orphanFixture starts replicas on one shared store, and collects their reports.
type orphanFixture struct {
	*testing.T
	records                            store.Scanner
	callCount, scanCount, troubleCount atomic.Int64
	failsNextScan                      atomic.Bool

	mu      sync.Mutex
	reports []idempotency.Record
}

// A scannableLink is one replica's connection to the fixture's store.
type scannableLink struct {
	*FaultStore
	fixture *orphanFixture
}

func (l scannableLink) Scan(ctx context.Context, prefixLength int) iter.Seq2[store.Entry, error] {
	l.fixture.scanCount.Add(1)
	if l.Down.Load() || l.fixture.failsNextScan.Swap(false) {
		return func(yield func(store.Entry, error) bool) { yield(store.Entry{}, ErrStoreDown) }
	}
	return l.fixture.records.Scan(ctx, prefixLength)
}

// chargeAndEnd runs a step, and then the scripted actions in the header Actions.
func chargeAndEnd(w http.ResponseWriter, r *http.Request) {
	_, _ = idempotency.Step(r.Context(), "charge", func(ctx context.Context) (string, error) {
		w.Header().Set("Downstream-Key", idempotency.DownstreamKey(ctx))
		return "", nil
	})
	newScriptedHandler(r.Header.Get("Actions"))(w, r)
}

// startReplica also returns a flag that disconnects the replica, which simulates its crash.
func (f *orphanFixture) startReplica(cfg config) (*Service, *atomic.Bool) {
	link := scannableLink{&FaultStore{Store: f.records}, f}
	cfg.Store = link
	cfg.Observer.StoreCall = func(_ string, _ time.Duration, err error) {
		if err == nil {
			f.callCount.Add(1)
		}
	}
	cfg.Observer.Trouble = func(kind idempotency.Trouble) {
		if kind == idempotency.TroubleRunOrphaned {
			f.troubleCount.Add(1)
		}
	}
	cfg.OnOrphanedRun = func(_ context.Context, r idempotency.Record) {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.reports = append(f.reports, r)
		panic("a fault in the hook must not stop later reports")
	}
	return newTestService(f.T, cfg, chargeAndEnd), &link.Down
}

// crashDuringRun starts a replica whose first and only run never ends.
func (f *orphanFixture) crashDuringRun() {
	s, isDown := f.startReplica(config{})
	s.ServeAsync(NewRequest("k", "{}", "Actions", "hang"))
	synctest.Wait()
	isDown.Store(true)
}

// expectReportsBetween checks that there are no new reports for quiet, and count of them by deadline.
func (f *orphanFixture) expectReportsBetween(quiet, deadline time.Duration, count int) []idempotency.Record {
	f.Helper()
	takeReports := func() (reports []idempotency.Record) {
		f.mu.Lock()
		defer f.mu.Unlock()
		reports, f.reports = f.reports, nil
		return reports
	}
	time.Sleep(quiet)
	early := takeReports()
	time.Sleep(deadline - quiet)
	reports := takeReports()
	if troubleCount := f.troubleCount.Swap(0); len(early) > 0 || len(reports) != count || troubleCount != int64(count) {
		f.Fatalf("got %d early reports, then %d, and %d troubles; expected 0, %d and %[4]d", len(early), len(reports), troubleCount, count)
	}
	return reports
}

func (f *orphanFixture) expectIdleAfterScans(expected int64) {
	f.Helper()
	time.Sleep(time.Minute)
	f.callCount.Store(0)
	f.expectReportsBetween(0, 10*time.Minute, 0)
	if f.callCount.Load() > 0 || f.scanCount.Load() != expected {
		f.Errorf("got %d calls while idle and %d scans, expected 0 and %d", f.callCount.Load(), f.scanCount.Load(), expected)
	}
}

func runOrphanTest(t *testing.T, name string, test func(*orphanFixture)) {
	runWithFakeClock(t, name, func(t *testing.T) { test(&orphanFixture{T: t, records: newMemoryStore(t)}) })
}

func TestOrphanedRunsAreReported(t *testing.T) {
	const quiet, deadline = 59 * time.Second, 2 * time.Minute

	runOrphanTest(t, "by their owner, unless a retry continues them", func(f *orphanFixture) {
		s, _ := f.startReplica(config{})
		other, _ := f.startReplica(config{})
		s.Post("done", "{}").Expect(f, "200")
		s.Post("abandoned", "{}", "Actions", "504")
		s.Post("retried", "{}", "Actions", "500")
		other.Post("retried", "{}").Expect(f, "200")
		s.Post("paused", "{}", "Actions", "500")
		f.expectReportsBetween(quiet, deadline, 2)
		f.expectIdleAfterScans(0)
	})

	runOrphanTest(t, "after a crash during a migration", func(f *orphanFixture) {
		previousStore := newMemoryStore(f)
		previousLink := &FaultStore{Store: previousStore}
		s, isDown := f.startReplica(config{PreviousStore: previousLink})
		s.ServeAsync(NewRequest("k", "{}", "Actions", "hang"))
		synctest.Wait()
		isDown.Store(true)
		previousLink.Down.Store(true)
		f.startReplica(config{PreviousStore: previousStore})
		f.expectReportsBetween(quiet, deadline, 1)
	})

	runOrphanTest(t, "by the restarted process, without a request", func(f *orphanFixture) {
		f.crashDuringRun()
		s, _ := f.startReplica(config{})
		report := f.expectReportsBetween(quiet, deadline, 1)[0]
		key, err := s.Operator().StepDownstreamKey(f.Context(), report.ID, "charge")
		if report.State != idempotency.StateAbandoned || report.Route != "POST /orders" || err != nil || key != report.Steps[0].DownstreamKey {
			f.Errorf("got %+v, and step key %q with %v", report, key, err)
		}
		f.expectIdleAfterScans(1)
	})

	runOrphanTest(t, "by one of several busy replicas, without repeating older reports", func(f *orphanFixture) {
		for i := range 3 {
			s, _ := f.startReplica(config{})
			s.Post("old"+strconv.Itoa(i), "{}", "Actions", "504")
			go func() {
				for requestIndex := range 600 {
					s.Post(strconv.Itoa(1000*i+requestIndex), "{}")
					time.Sleep(time.Second)
				}
			}()
		}
		f.expectReportsBetween(quiet, 5*time.Minute, 3)
		f.crashDuringRun()
		f.expectReportsBetween(quiet, deadline, 1)
		time.Sleep(5 * time.Minute)
		f.expectIdleAfterScans(1)
	})

	runOrphanTest(t, "after the replica that found them has crashed too", func(f *orphanFixture) {
		f.crashDuringRun()
		_, isDown := f.startReplica(config{})
		time.Sleep(55 * time.Second)
		isDown.Store(true)
		time.Sleep(time.Hour)
		f.startReplica(config{})
		f.expectReportsBetween(0, deadline, 1)
		f.expectIdleAfterScans(2)
	})

	runOrphanTest(t, "after a shutdown, which causes a scan only if it leaves some", func(f *orphanFixture) {
		for _, actions := range []string{"200", "500"} {
			s, _ := f.startReplica(config{})
			s.Post(actions, "{}", "Actions", actions)
			time.Sleep(45 * time.Second)
			s.Post("last", "{}")
			if err := s.Shutdown(f.Context()); err != nil {
				f.Error(err)
			}
		}
		f.startReplica(config{})
		f.expectReportsBetween(0, deadline, 1)
		f.expectIdleAfterScans(1)
	})

	runOrphanTest(t, "after an operator has resumed them, but not once the previous store has their outcome", func(f *orphanFixture) {
		previousStore := newMemoryStore(f)
		s, _ := f.startReplica(config{PreviousStore: previousStore})
		s.Post("resumed", "{}", "Actions", "504")
		abandoned, _ := s.Lookup(f.Context(), Caller, "resumed")
		if err := s.Operator().Resume(f.Context(), abandoned.ID); err != nil {
			f.Error(err)
		}
		s.Post("finished", "{}", "Actions", "500")
		newTestService(f, config{Store: previousStore}, chargeAndEnd).Post("finished", "{}").Expect(f, "200")
		if report := f.expectReportsBetween(quiet, deadline, 1)[0]; report.ID != abandoned.ID {
			f.Errorf("got %+v, expected the resumed run", report)
		}
	})

	runOrphanTest(t, "after a scan that has failed", func(f *orphanFixture) {
		f.crashDuringRun()
		f.failsNextScan.Store(true)
		f.startReplica(config{})
		f.expectReportsBetween(quiet, deadline+time.Minute, 1)
		f.expectIdleAfterScans(2)
	})

	runOrphanTest(t, "after a store outage", func(f *orphanFixture) {
		s, isDown := f.startReplica(config{})
		s.Post("k", "{}", "Actions", "500")
		isDown.Store(true)
		time.Sleep(time.Hour)
		isDown.Store(false)
		f.expectReportsBetween(0, time.Minute, 1)
		f.expectIdleAfterScans(0)
	})

	runOrphanTest(t, "only to their own service", func(f *orphanFixture) {
		other, _ := f.startReplica(config{ServiceName: "other"})
		other.Post("other", "{}", "Actions", "500")
		f.crashDuringRun()
		f.startReplica(config{})
		f.expectReportsBetween(quiet, deadline, 2)
		f.expectIdleAfterScans(1)
	})

	runWithFakeClock(t, "on the memory store", func(t *testing.T) {
		var reportCount atomic.Int64
		s := newTestService(t, config{OnOrphanedRun: func(context.Context, idempotency.Record) { reportCount.Add(1) }}, newScriptedHandler("504"))
		s.Post("k", "{}")
		time.Sleep(deadline)
		if reportCount.Load() != 1 {
			t.Errorf("got %d reports, expected 1", reportCount.Load())
		}
	})
}
