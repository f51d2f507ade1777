package pgstore

import (
	"cmp"
	"context"
	"regexp"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store_postgres/internal/pgtx"
)

const (
	// maxDedicatedConns allows one connection for each concurrent batch, and one for sweeps and scans.
	maxDedicatedConns = batch.MaxConnections + 1

	// defaultConnectTimeout replaces pgx's default, with which a connection attempt
	// to an unreachable server occupies a pool slot for two minutes.
	defaultConnectTimeout = 5 * time.Second
)

// clonePool opens a pool with the application's settings. poolConfig is a copy of
// its pool's configuration, or nil if it has a *sql.DB. connConfig is a copy of the
// configuration of one of its connections.
func clonePool(ctx context.Context, poolConfig *pgxpool.Config, connConfig *pgx.ConnConfig) (*pgxpool.Pool, error) {
	// pgx panics if NewWithConfig or ConnectConfig receives a configuration that came
	// from New2 or Connect2. Those must be recreated from their original arguments.
	switch {
	case poolConfig != nil && poolConfig.New2Options != nil:
		return openPoolWithOptions(ctx, poolConfig.ConnString(), *poolConfig.New2Options)
	case poolConfig != nil:
		return openPoolWithConfig(ctx, poolConfig)
	case connConfig.Connect2Options != nil:
		return openPoolWithOptions(ctx, connConfig.ConnString(), pgxpool.Options{Connection: *connConfig.Connect2Options})
	default:
		poolConfig, err := pgxpool.ParseConfig(connConfig.ConnString())
		if err != nil {
			return nil, err
		}
		poolConfig.ConnConfig = connConfig
		return openPoolWithConfig(ctx, poolConfig)
	}
}

// openPoolWithConfig applies the store's settings to config, and calls [pgxpool.NewWithConfig].
func openPoolWithConfig(ctx context.Context, config *pgxpool.Config) (*pgxpool.Pool, error) {
	config.MaxConns = maxDedicatedConns
	config.MinConns = 0
	config.MinIdleConns = 0
	config.ConnConfig.ConnectTimeout = cmp.Or(config.ConnConfig.ConnectTimeout, defaultConnectTimeout)
	config.BeforeClose = addSocketCloseHook(config.BeforeClose)
	config.ConnConfig.OnNotice = addStandbyNoticeHook(config.ConnConfig.OnNotice)
	hasUseHooks := config.PrepareConn != nil || config.BeforeAcquire != nil || config.AfterRelease != nil //nolint:staticcheck // the application may use the deprecated hook
	config.AfterConnect = addSettingsHook(config.AfterConnect, config.ConnConfig.ConnectTimeout, hasUseHooks)
	return pgxpool.NewWithConfig(ctx, config)
}

// openPoolWithOptions applies the store's settings to options, and calls [pgxpool.New2].
func openPoolWithOptions(ctx context.Context, connString string, options pgxpool.Options) (*pgxpool.Pool, error) {
	options.MaxConns = maxDedicatedConns
	options.MinConns = new(int32(0))
	options.MinIdleConns = new(int32(0))

	timeout := findConnectTimeout(connString, options)
	if timeout == 0 {
		// connect_timeout applies to each address. Options.ConnectTimeout limits the
		// whole attempt, so one unreachable host would prevent failover to the next.
		timeout = defaultConnectTimeout
		connString = prependParam(connString, "connect_timeout="+strconv.Itoa(int(timeout.Seconds())))
		if options.Connection.ConnStringAllowedKeys != nil {
			options.Connection.ConnStringAllowedKeys = append(options.Connection.ConnStringAllowedKeys, "connect_timeout")
		}
	}
	options.BeforeClose = addSocketCloseHook(options.BeforeClose)
	options.Connection.OnNotice = addStandbyNoticeHook(options.Connection.OnNotice)
	options.AfterConnect = addSettingsHook(options.AfterConnect, timeout, options.PrepareConn != nil || options.AfterRelease != nil)
	return pgxpool.New2(ctx, connString, options)
}

// findConnectTimeout returns the timeout that the application has set in options,
// connString, a service file or the environment. It returns zero if there is none.
func findConnectTimeout(connString string, options pgxpool.Options) time.Duration {
	if options.ConnectTimeout != nil && *options.ConnectTimeout > 0 {
		return *options.ConnectTimeout
	}
	// Connect2 does not expose its resolved settings, but ParseConfig reads the same sources.
	config, err := pgconn.ParseConfig(connString)
	if err != nil {
		return 0
	}
	return config.ConnectTimeout
}

// connURLPattern splits a connection URL at its query. Unlike net/url, pgx accepts
// a list of hosts, and a "?" in the password.
var connURLPattern = regexp.MustCompile(`(?s)^(postgres(?:ql)?://(?:[^@/]*@)?[^?]*)\??(.*)$`)

// prependParam adds param, a name=value pair, as the first parameter of connString.
// The last value of a name applies, so param is only a default.
func prependParam(connString, param string) string {
	match := connURLPattern.FindStringSubmatch(connString)
	if match == nil {
		return param + " " + connString
	}
	base, query := match[1], match[2]
	if query == "" {
		return base + "?" + param
	}
	return base + "?" + param + "&" + query
}

type afterConnectHook = func(context.Context, *pgx.Conn) error

// addSettingsHook returns a hook that calls appHook, if it is not nil, and then configures the
// session. hasUseHooks is true if the application has hooks that run between uses of a
// connection, which could reset its settings.
func addSettingsHook(appHook afterConnectHook, timeout time.Duration, hasUseHooks bool) afterConnectHook {
	return func(ctx context.Context, conn *pgx.Conn) error {
		if appHook != nil {
			if err := appHook(ctx, conn); err != nil {
				return err
			}
		}
		ctx, cancel := context.WithTimeout(ctx, timeout) // connect_timeout does not apply to hooks
		defer cancel()
		if err := pgtx.SetKeepalive(ctx, conn); err != nil || hasUseHooks {
			return err
		}
		return applySessionSettings(ctx, conn)
	}
}

// addSocketCloseHook returns a hook that calls appHook, if it is not nil, and then closes the
// socket of a connection that has failed. Otherwise pgx reads from it for up to 15 seconds,
// which downloads the rest of a large record, and keeps a silent connection in the pool.
func addSocketCloseHook(appHook func(*pgx.Conn)) func(*pgx.Conn) {
	return func(conn *pgx.Conn) {
		if appHook != nil {
			appHook(conn)
		}
		if conn.IsClosed() {
			_ = conn.PgConn().Conn().Close()
		}
	}
}
