-- The index of a folder store, version 2. docs/format.md explains it. Times are Unix times in nanoseconds.
PRAGMA user_version = 2;

CREATE TABLE pool (
    max_bytes INTEGER,
    kept_bytes INTEGER NOT NULL
);
INSERT INTO pool VALUES (NULL, 0);

CREATE TABLE files (
    id INTEGER PRIMARY KEY,
    size INTEGER NOT NULL
);

-- Each byte of a file belongs to exactly one page, hole or claim.
CREATE TABLE pages (
    key TEXT NOT NULL UNIQUE,
    file INTEGER NOT NULL,
    start INTEGER NOT NULL,
    size INTEGER NOT NULL,
    saved_at INTEGER NOT NULL,
    used_at INTEGER NOT NULL,
    tenant TEXT,
    priority REAL,
    kept_until INTEGER
);
CREATE INDEX pages_by_use ON pages (used_at) WHERE priority IS NULL;
CREATE INDEX pages_by_priority ON pages (priority, used_at) WHERE priority IS NOT NULL;
CREATE INDEX pages_by_expiry ON pages (kept_until) WHERE kept_until IS NOT NULL;
CREATE INDEX pages_by_tenant ON pages (tenant) WHERE tenant IS NOT NULL;

CREATE TABLE holes (
    file INTEGER NOT NULL,
    start INTEGER NOT NULL,
    size INTEGER NOT NULL,
    PRIMARY KEY (file, start)
) WITHOUT ROWID;
CREATE INDEX holes_by_size ON holes (size);

CREATE TABLE claims (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    member TEXT NOT NULL,
    slots TEXT NOT NULL
);

CREATE TABLE deletions (
    tenant TEXT PRIMARY KEY,
    deleted_at INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TABLE pins (
    name TEXT NOT NULL,
    key TEXT NOT NULL,
    until INTEGER NOT NULL,
    PRIMARY KEY (name, key)
) WITHOUT ROWID;
CREATE INDEX pins_by_key ON pins (key);

CREATE TRIGGER count_kept AFTER UPDATE OF priority ON pages WHEN (old.priority IS NULL) != (new.priority IS NULL)
BEGIN
    UPDATE pool SET kept_bytes = kept_bytes + iif(new.priority IS NULL, -new.size, new.size);
END;

CREATE TRIGGER unpin AFTER DELETE ON pages WHEN old.priority IS NOT NULL
BEGIN
    DELETE FROM pins WHERE key = old.key;
END;

CREATE TRIGGER uncount_kept AFTER DELETE ON pages WHEN old.priority IS NOT NULL
BEGIN
    UPDATE pool SET kept_bytes = kept_bytes - old.size;
END;
