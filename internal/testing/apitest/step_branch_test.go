package apitest

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
	. "github.com/idempotency/idempotency/internal/testing/ruletest" //nolint:revive // nearly every line uses these fixtures
	"github.com/idempotency/idempotency/store"
)

func runVoidStep(ctx context.Context, name string, fn func(context.Context) error) error {
	_, err := idempotency.Step(ctx, name, func(ctx context.Context) (bool, error) { return true, fn(ctx) })
	return err
}

func selectFirstAttemptError(attempt int, err error) error {
	if attempt == 0 {
		return err
	}
	return nil
}

// newCommitOutageStore applies the first commit, drops its reply, and is then down for 3 s.
func newCommitOutageStore(t *testing.T) *TxStore {
	faultStore := &FaultStore{Store: newMemoryStore(t)}
	txStore := &TxStore{}
	txStore.Store = afterSwapStore{faultStore, func() {
		if txStore.DropNextCommitReply.Load() {
			faultStore.Down.Store(true)
			time.AfterFunc(3*time.Second, func() { faultStore.Down.Store(false) })
		}
	}}
	return txStore
}

type afterSwapStore struct {
	store.Store
	afterSwap func()
}

func (s afterSwapStore) Swap(ctx context.Context, w store.Write) (store.Record, bool, error) {
	defer s.afterSwap()
	return s.Store.Swap(ctx, w)
}

func TestRetryLoopCommitsTransactionOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		txStore := newCommitOutageStore(t)
		err := runDo(t, config{Store: txStore}, func(ctx context.Context) (err error) {
			for index := range 3 {
				stepCtx, cancel := context.WithTimeout(ctx, 2500*time.Millisecond)
				err = runVoidStep(stepCtx, "debit", func(ctx context.Context) error {
					txStore.DropNextCommitReply.Store(index == 0)
					return InsertRow(ctx, "debit")
				})
				cancel()
				if err == nil {
					break
				}
			}
			return err
		})
		if rows := txStore.Rows(); len(rows) != 1 {
			t.Errorf("got rows %q and error %v, expected one row", rows, err)
		}
	})
}

func TestAmbiguousCommitKeepsItsBranch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		txStore := newCommitOutageStore(t)
		var effects effectLog
		for range 2 {
			_ = runDo(t, config{Store: txStore}, func(ctx context.Context) error {
				_ = effects.runStep(ctx, "charge", nil)
				stepCtx, cancel := context.WithTimeout(ctx, 2500*time.Millisecond)
				defer cancel()
				if err := runVoidStep(stepCtx, "order", func(ctx context.Context) error {
					txStore.DropNextCommitReply.Store(true)
					return InsertRow(ctx, "order")
				}); err != nil {
					return errors.Join(err, effects.runStep(ctx, "refund", nil))
				}
				return effects.runStep(ctx, "ship", nil)
			})
		}
		effects.expectEffects(t, "charge", "ship")
	})
}

func TestStepRunsAgainAfterTokenRefresh(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := config{Store: newMemoryStore(t)}
		errExpired := errors.New("token expired")
		tokenErr := errExpired
		var effects effectLog
		var err error
		for attempt := range 5 {
			err = runDo(t, cfg, func(ctx context.Context) error {
				_ = effects.runStep(ctx, "reserve", nil)
				err := effects.runStep(ctx, "charge", tokenErr)
				if !errors.Is(err, errExpired) {
					return err
				}
				if err := effects.runStep(ctx, "refresh", selectFirstAttemptError(attempt, errRateLimit)); err != nil {
					return err
				}
				tokenErr = nil
				return effects.runStep(ctx, "charge", tokenErr)
			})
		}
		if err != nil {
			t.Errorf("attempt 5: got %v and effects %q, expected success", err, effects.names)
		}
	})
}

func TestRepeatedRetryableFailureDoesNotAllowAnotherBranch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := config{Store: newMemoryStore(t)}
		var effects effectLog
		for attempt := range 2 {
			_ = runDo(t, cfg, func(ctx context.Context) error {
				_ = effects.runStep(ctx, "analytics", idempotency.MarkRetryable(errRateLimit))
				err := effects.runStep(ctx, "primary", &sdkError{402})
				provider := "provider-c"
				if _, ok := errors.AsType[*sdkError](err); ok {
					provider = "provider-b"
				}
				if err := effects.runStep(ctx, provider, nil); err != nil {
					return err
				}
				return effects.runStep(ctx, "receipt", selectFirstAttemptError(attempt, errReceipt))
			})
		}
		effects.expectEffects(t, "provider-b")
	})
}

func TestSuccessOnAnotherBranchIsNotStored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var effects effectLog
		s := newTestService(t, config{}, func(w http.ResponseWriter, r *http.Request) {
			ctx := r.Context()
			if _, ok := errors.AsType[*sdkError](effects.runStep(ctx, "primary", &sdkError{402})); !ok {
				fmt.Fprint(w, `{"paid":false}`)
				return
			}
			_ = effects.runStep(ctx, "fallback", nil)
			w.WriteHeader(http.StatusInternalServerError)
		})
		s.Post("k", "{}")
		s.Post("k", "{}")
		if got := s.Post("k", "{}"); got.String() != StoreUnavailable {
			t.Errorf("got %v %s with effects %q, expected a rejection", got, got.Body, effects.names)
		}
	})
}

func TestRejectionOnAnotherBranchHasNoHeaderOfTheHandler(t *testing.T) {
	var effects effectLog
	comparesIdentity := true
	s := newTestService(t, config{}, func(w http.ResponseWriter, r *http.Request) {
		err := effects.runStep(r.Context(), "charge", errDeclined)
		w.Header().Set("Content-Encoding", "gzip")
		w.Header().Add("Vary", "Accept-Encoding")
		if comparesIdentity && err != errDeclined { //nolint:errorlint // a replayed error takes this branch
			w.WriteHeader(http.StatusPaymentRequired)
			return
		}
		_ = effects.runStep(r.Context(), "fallback", nil)
		w.WriteHeader(http.StatusInternalServerError)
	})
	outer := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Vary", "Origin")
		s.ServeHTTP(w, r)
	})
	expectResponse := func(expected, expectedHeader string) {
		t.Helper()
		header := Serve(outer, NewRequest("k", "{}")).Expect(t, expected).Header
		if got := fmt.Sprint(header["Content-Encoding"], header["Vary"]); got != expectedHeader {
			t.Errorf("%s: got Content-Encoding and Vary %s, expected %s", expected, got, expectedHeader)
		}
	}
	expectResponse("500", "[gzip] [Origin Accept-Encoding]")
	expectResponse(StoreUnavailable, "[] [Origin]")
	comparesIdentity = false
	expectResponse("500", "[gzip] [Origin Accept-Encoding]")
	effects.expectEffects(t, "fallback")
}

func TestErrgroupWithTwoFailuresFinishesOnRetry(t *testing.T) {
	for _, withContext := range []bool{false, true} {
		runWithFakeClock(t, fmt.Sprint(withContext), func(t *testing.T) {
			cfg := config{Store: newMemoryStore(t), RerunAbandoned: true}
			var effects effectLog
			var err error
			for attempt := range 5 {
				err = runDo(t, cfg, func(ctx context.Context) error {
					_ = effects.runStep(ctx, "charge", nil)
					group, groupCtx := new(errgroup.Group), ctx
					if withContext {
						group, groupCtx = errgroup.WithContext(ctx)
					}
					group.Go(func() error {
						return runVoidStep(groupCtx, "hotel", func(ctx context.Context) error {
							select {
							case <-time.After(time.Second):
							case <-ctx.Done(): // like a gRPC status, the error does not wrap context.Canceled
							}
							return errRateLimit
						})
					})
					group.Go(func() error {
						time.Sleep(time.Millisecond) // prepares the request
						return effects.runStep(groupCtx, "flight", errDeclined)
					})
					name := "queue"
					if errors.Is(group.Wait(), errDeclined) {
						name = "refund"
					}
					return effects.runStep(ctx, name, selectFirstAttemptError(attempt, errReceipt))
				})
			}
			if err != nil {
				t.Errorf("attempt 5: got %v and effects %q, expected success", err, effects.names)
			}
		})
	}
}

func TestRetryableItemRunsBesideARecordedFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := config{Store: newMemoryStore(t)}
		var effects effectLog
		var err error
		for attempt := range 5 {
			err = runDo(t, cfg, func(ctx context.Context) error {
				var group errgroup.Group
				group.Go(func() error {
					_ = runVoidStep(ctx, "item-1", func(context.Context) error { time.Sleep(time.Second); return errDeclined })
					return nil
				})
				group.Go(func() error {
					time.Sleep(time.Millisecond) // prepares the request
					return effects.runStep(ctx, "item-2", selectFirstAttemptError(attempt, idempotency.MarkRetryable(errRateLimit)))
				})
				err := group.Wait()
				return errors.Join(err, effects.runStep(ctx, "audit", nil))
			})
		}
		if err != nil {
			t.Errorf("attempt 5: got %v and effects %q, expected success", err, effects.names)
		}
	})
}

func TestNewNestedStepRunsInARetriedItem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := config{Store: newMemoryStore(t)}
		var effects effectLog
		var err error
		for attempt := range 5 {
			err = runDo(t, cfg, func(ctx context.Context) (err error) {
				if errors.Is(effects.runStep(ctx, "primary", errDeclined), errDeclined) {
					_ = effects.runStep(ctx, "fallback", nil)
				}
				for index := range 2 {
					err = errors.Join(err, runVoidStep(ctx, fmt.Sprint("item-", index), func(ctx context.Context) error {
						if attempt == 0 && index == 0 {
							return idempotency.MarkRetryable(errRateLimit) // a lookup fails
						}
						return idempotency.MarkRetryable(effects.runStep(ctx, fmt.Sprint("ship-", index), nil))
					}))
				}
				return err
			})
			if attempt > 0 && err != nil {
				t.Errorf("attempt %d: got %v, expected success", attempt+1, err)
			}
		}
		if err != nil {
			t.Errorf("attempt 5: got %v and effects %q, expected success", err, effects.names)
		}
	})
}

func TestErrgroupWithTwoFailuresCompensatesOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var effects effectLog
		receiptErr := errReceipt
		s := newTestService(t, config{}, func(w http.ResponseWriter, r *http.Request) {
			ctx := r.Context()
			_ = effects.runStep(ctx, "analytics", idempotency.MarkRetryable(errRateLimit))
			_ = effects.runStep(ctx, "charge", nil)
			var group errgroup.Group
			group.Go(func() error {
				return runVoidStep(ctx, "hotel", func(context.Context) error { time.Sleep(time.Second); return errRateLimit })
			})
			group.Go(func() error {
				time.Sleep(time.Millisecond)
				return effects.runStep(ctx, "flight", errDeclined)
			})
			name := "voucher"
			if errors.Is(group.Wait(), errDeclined) {
				name = "refund"
			}
			_ = effects.runStep(ctx, name, nil)
			if effects.runStep(ctx, "receipt", receiptErr) != nil {
				w.WriteHeader(http.StatusInternalServerError)
			}
		})
		s.Post("k", "{}")
		receiptErr = nil
		s.Post("k", "{}")
		effects.expectEffects(t, "charge", "refund", "receipt")
	})
}

func TestCanceledSiblingIsNotRecordedAfterRetryableError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := config{Store: newMemoryStore(t), RerunAbandoned: true}
		var effects effectLog
		var err error
		for attempt := range 5 {
			err = runDo(t, cfg, func(ctx context.Context) error {
				group, groupCtx := errgroup.WithContext(ctx)
				group.Go(func() error {
					return runVoidStep(groupCtx, "a", func(context.Context) error {
						time.Sleep(time.Second)
						return selectFirstAttemptError(attempt, idempotency.MarkRetryable(errRateLimit))
					})
				})
				group.Go(func() error {
					time.Sleep(time.Millisecond)
					return runVoidStep(groupCtx, "b", func(ctx context.Context) error {
						select {
						case <-ctx.Done():
							return ctx.Err()
						case <-time.After(2 * time.Second):
							return nil
						}
					})
				})
				return errors.Join(group.Wait(), effects.runStep(ctx, "audit", nil))
			})
		}
		if err != nil {
			t.Errorf("attempt 5: got %v, expected success", err)
		}
	})
}

func TestRetryMayCancelTheParentOfItsLastStep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := config{Store: newMemoryStore(t), RerunAbandoned: true}
		var effects effectLog
		var err error
		for range 5 {
			err = runDo(t, cfg, func(ctx context.Context) error {
				group, groupCtx := errgroup.WithContext(ctx)
				group.Go(func() error {
					err := effects.runStep(groupCtx, "flight", errDeclined)
					_ = runVoidStep(groupCtx, "refund", func(context.Context) error { time.Sleep(time.Second); return nil })
					return err
				})
				group.Go(func() error {
					time.Sleep(time.Millisecond)
					return runVoidStep(groupCtx, "hotel", func(ctx context.Context) error {
						idempotency.Release(ctx)
						_ = runVoidStep(ctx, "room", func(context.Context) error { time.Sleep(2 * time.Second); return nil })
						return errRateLimit
					})
				})
				return group.Wait()
			})
		}
		if !errors.Is(err, errDeclined) {
			t.Errorf("attempt 5: got %v, expected %v", err, errDeclined)
		}
	})
}
