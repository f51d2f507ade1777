package pgstore

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"
)

const (
	// connectBackoff is how long the pool uses only its open connections after the
	// server has rejected a new one.
	connectBackoff   = time.Second
	idlePollInterval = time.Millisecond
)

// A dedicatedPool holds the connections for batches, sweeps and scans. It is
// separate from the application's pool, which handlers can exhaust.
type dedicatedPool struct {
	conns           *pgxpool.Pool
	backoffDeadline atomic.Pointer[time.Time] // the end of the latest connectBackoff
	idleWaitLock    *semaphore.Weighted       // held by the batch that gets the next idle connection
	maintenanceLock *semaphore.Weighted       // held while a sweep or a scan uses a connection
	queryLock       *semaphore.Weighted       // held by queryBool
}

// openDedicatedPool takes the arguments of clonePool.
func openDedicatedPool(ctx context.Context, poolConfig *pgxpool.Config, connConfig *pgx.ConnConfig) (*dedicatedPool, error) {
	conns, err := clonePool(ctx, poolConfig, connConfig)
	if err != nil {
		return nil, err
	}
	return &dedicatedPool{
		conns: conns, idleWaitLock: semaphore.NewWeighted(1), maintenanceLock: semaphore.NewWeighted(1), queryLock: semaphore.NewWeighted(1),
	}, nil
}

func (p *dedicatedPool) Close() { p.conns.Close() }

// acquireConn returns a connection for a batch. While the server rejects new
// connections, as it does at max_connections, batches queue for the open ones.
func (p *dedicatedPool) acquireConn(ctx context.Context) (*pgxpool.Conn, error) {
	for {
		if p.isBackingOff() {
			conn, err := p.waitForIdleConn(ctx)
			if conn != nil || err != nil {
				return conn, err
			}
		}
		conn, err := p.conns.Acquire(ctx)
		_, rejected := errors.AsType[*pgconn.PgError](err)
		if !rejected || !p.hasOpenConns() {
			return conn, err
		}
		p.backoffDeadline.Store(new(time.Now().Add(connectBackoff)))
	}
}

func (p *dedicatedPool) isBackingOff() bool {
	deadline := p.backoffDeadline.Load()
	return deadline != nil && time.Now().Before(*deadline)
}

func (p *dedicatedPool) hasOpenConns() bool {
	stat := p.conns.Stat()
	return stat.IdleConns()+stat.AcquiredConns() > 0
}

// waitForIdleConn acquires a connection without opening one. It returns nil if none
// is open. It polls, because pgxpool has no way to wait only for a release.
func (p *dedicatedPool) waitForIdleConn(ctx context.Context) (*pgxpool.Conn, error) {
	if err := p.idleWaitLock.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer p.idleWaitLock.Release(1)
	for p.hasOpenConns() && ctx.Err() == nil {
		if idleConns := p.conns.AcquireAllIdle(ctx); len(idleConns) > 0 {
			for _, conn := range idleConns[1:] {
				conn.Release()
			}
			return idleConns[0], nil
		}
		time.Sleep(idlePollInterval)
	}
	return nil, ctx.Err()
}

// recoverConn makes conn reusable after a batch failed with err, or closes it so
// that the pool discards it.
func (p *dedicatedPool) recoverConn(ctx context.Context, conn *pgx.Conn, err error) {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && pgErr.Code == codeReadOnlyTransaction {
		// After a failover, every open connection is to the former primary, and
		// only a new one can reach the current primary.
		_ = conn.Close(ctx)
		p.conns.Reset()
	} else if conn.PgConn().TxStatus() == 'E' {
		_, _ = conn.Exec(ctx, "ROLLBACK")
	}
}

// sendMaintenanceBatch sends a batch that serves no request, such as that of a sweep
// or a scan. These batches are serialized, so they never use more than one connection.
func (p *dedicatedPool) sendMaintenanceBatch(ctx context.Context, b *pgx.Batch) error {
	if err := p.maintenanceLock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer p.maintenanceLock.Release(1)
	return p.conns.AcquireFunc(ctx, func(conn *pgxpool.Conn) error { return sendWithSettings(ctx, conn.Conn(), b) })
}

// queryBool implements [pgtx.Monitor]. Its calls are serialized, so they never use more
// than one connection. It does not wait for a sweep, whose connection may be silent.
func (p *dedicatedPool) queryBool(ctx context.Context, sql string, args ...any) (result bool, err error) {
	if err := p.queryLock.Acquire(ctx, 1); err != nil {
		return false, err
	}
	defer p.queryLock.Release(1)
	conn, err := p.acquireConn(ctx)
	if err != nil {
		return false, err
	}
	defer conn.Release()
	err = conn.QueryRow(ctx, sql, args...).Scan(&result)
	return result, err
}
