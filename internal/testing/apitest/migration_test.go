package apitest

import (
	"errors"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
	. "github.com/idempotency/idempotency/internal/testing/ruletest" //nolint:revive // nearly every line uses these fixtures
	"github.com/idempotency/idempotency/store"
)

// A migrationFixture has a replica from before a move to another store, one during it and one after it.
type migrationFixture struct {
	before, during, after *Service
	oldStore, newStore    store.Store
	oldLink, newLink      *FaultStore // of the replica during the migration
}

func newMigrationFixture(t *testing.T, cfg config, handler http.HandlerFunc) *migrationFixture {
	f := &migrationFixture{oldStore: newMemoryStore(t), newStore: newMemoryStore(t)}
	f.oldLink, f.newLink = &FaultStore{Store: f.oldStore}, &FaultStore{Store: f.newStore}
	start := func(current, previous store.Store) *Service {
		cfg.Store, cfg.PreviousStore = current, previous
		return newTestService(t, cfg, handler)
	}
	f.before, f.during, f.after = start(f.oldStore, nil), start(f.newLink, f.oldLink), start(f.newStore, nil)
	t.Cleanup(func() { time.Sleep(time.Minute) })
	return f
}

func (f *migrationFixture) countRuns() int64 {
	return f.before.RunCount.Load() + f.during.RunCount.Load() + f.after.RunCount.Load()
}

func TestMigrationRejectsKeysWhileEitherStoreIsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newMigrationFixture(t, config{}, nil)
		for key, link := range map[string]*FaultStore{"old": f.oldLink, "new": f.newLink} {
			link.Down.Store(true)
			f.during.Post(key, "{}").Expect(t, StoreUnavailable)
			if err := f.during.CheckHealth(t.Context()); !errors.Is(err, ErrStoreDown) {
				t.Errorf("got health %v, expected %v", err, ErrStoreDown)
			}
			link.Down.Store(false)
			time.Sleep(2 * time.Second)
			first := f.during.Post(key, "{}").Expect(t, "201")
			f.before.Post(key, "{}").ExpectReplayOf(t, first)
			f.after.Post(key, "{}").ExpectReplayOf(t, first)
		}
	})
}

func TestMigratingRunHoldsBothLocationsUntilItsOutcomeIsStored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newMigrationFixture(t, config{RerunAbandoned: true}, newSlowHandler(time.Minute, CreateOrder))
		response := f.during.ServeAsync(NewRequest("k", "{}"))
		for range 58 {
			time.Sleep(time.Second)
			f.before.Post("k", "{}").Expect(t, InProgress)
			f.after.Post("k", "{}").Expect(t, InProgress)
		}
		f.oldLink.Down.Store(true)
		first := (<-response).Expect(t, "201")
		f.oldLink.Down.Store(false)
		time.Sleep(2 * time.Second)
		f.before.Post("k", "{}").ExpectReplayOf(t, first)
		f.after.Post("k", "{}").ExpectReplayOf(t, first)
	})
}

func TestMigratingReplicaFollowsStreamInEitherLocation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newMigrationFixture(t, waitingConfig, func(w http.ResponseWriter, _ *http.Request) { writeEvents(w, 400) })
		for key, replicas := range map[string][2]*Service{
			"a": {f.before, f.during}, "b": {f.during, f.before}, "c": {f.during, f.after}, "d": {f.after, f.during},
		} {
			first := replicas[0].ServeAsync(NewRequest(key, "{}"))
			synctest.Wait()
			replicas[1].Post(key, "{}").ExpectReplayOf(t, <-first)
		}
	})
}

func TestRetriesAttachInBothLocationsOfOneRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newMigrationFixture(t, waitingConfig, func(w http.ResponseWriter, _ *http.Request) { writeEvents(w, 400) })
		response := f.during.ServeAsync(NewRequest("k", "{}"))
		synctest.Wait()
		inPrevious, inCurrent := f.before.ServeAsync(NewRequest("k", "{}")), f.during.ServeAsync(NewRequest("k", "{}"))
		first := <-response
		(<-inPrevious).ExpectReplayOf(t, first)
		(<-inCurrent).ExpectReplayOf(t, first)
	})
}

func TestUnknownOutcomeSurvivesMigrationUntilItIsResolved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newMigrationFixture(t, config{}, newScriptedHandler("504"))
		f.before.Post("earlier", "{}")
		f.during.Post("earlier", "{}").Expect(t, OutcomeUnknown)
		f.during.Post("k", "{}")
		for _, replica := range []*Service{f.before, f.during, f.after} {
			replica.Post("k", "{}").Expect(t, OutcomeUnknown)
		}
		for _, key := range []string{"earlier", "k"} {
			abandoned, _ := f.during.Lookup(t.Context(), Caller, key)
			if err := f.during.Operator().Resolve(t.Context(), abandoned.ID, idempotency.Response{Status: 202}); err != nil {
				t.Error(err)
			}
			f.before.Post(key, "{}").Expect(t, "202 replay")
			f.during.Post(key, "{}").Expect(t, "202 replay")
		}
		f.after.Post("k", "{}").Expect(t, "202 replay")
		if runCount := f.countRuns(); runCount != 2 {
			t.Errorf("got %d runs, expected 2", runCount)
		}
	})
}

func TestOneRetryTakesOverCrashedRunInBothLocations(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		blocker := NewBlockingHandler(t)
		f := newMigrationFixture(t, config{}, blocker.ServeHTTP)
		defer blocker.Unblock()
		f.during.ServeAsync(NewRequest("k", "{}"))
		<-blocker.Entered
		f.oldLink.Down.Store(true)
		f.newLink.Down.Store(true)
		time.Sleep(6 * time.Second)
		s := newTestService(t, config{Store: f.newStore, PreviousStore: f.oldStore, RerunAbandoned: true}, nil)
		first := s.Post("k", "{}").Expect(t, "201")
		f.before.Post("k", "{}").ExpectReplayOf(t, first)
		f.after.Post("k", "{}").ExpectReplayOf(t, first)
	})
}

func TestMigrationToOneTransactionCommitsOnceAfterCrash(t *testing.T) {
	for name, hasCommitted := range map[string]bool{"before the commit": false, "after the commit": true} {
		runWithFakeClock(t, name, func(t *testing.T) {
			oldStore, newStore := newMemoryStore(t), newMemoryStore(t)
			oldLink, newLink := &FaultStore{Store: oldStore}, &FaultStore{Store: newStore}
			crashing, surviving := &TxStore{Store: newLink}, &TxStore{Store: newStore}
			var crashOnce atomic.Bool
			handler := func(w http.ResponseWriter, r *http.Request) {
				_ = InsertRow(r.Context(), "charge")
				if !crashOnce.Swap(true) {
					oldLink.Down.Store(true)
					newLink.Down.Store(!hasCommitted)
				}
				CreateOrder(w, r)
			}
			newTestService(t, config{Store: crashing, PreviousStore: oldLink}, handler).Post("k", "{}")
			before := newTestService(t, config{Store: oldStore}, handler)
			before.PostWhile("k", "{}", InProgress).Expect(t, OutcomeUnknown)
			got := newTestService(t, config{Store: surviving, PreviousStore: oldStore}, handler).PostWhile("k", "{}", InProgress)
			if rowCount := len(crashing.Rows()) + len(surviving.Rows()); rowCount != 1 || got.Status != http.StatusCreated {
				t.Errorf("got %v and %d committed rows, expected 201 and 1", got, rowCount)
			}
		})
	}
}

func TestPreviousStoreWithSameRecordsIsMisconfigured(t *testing.T) {
	testStore := newMemoryStore(t)
	s := newTestService(t, config{Store: testStore, PreviousStore: Wrapper{Store: testStore}}, nil)
	s.Post("k", "{}").Expect(t, Misconfigured)
	newTestService(t, config{Store: testStore}, nil).Post("k", "{}").Expect(t, "201")
}
