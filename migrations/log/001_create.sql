-- The decision log. Every function here expects READ COMMITTED, except record_commit.

-- One row: which log this is, and where it was last seen.
create table {schema}.log (
    is_only_row boolean primary key default true check (is_only_row),
    id bigint not null default ('x' || left(md5(gen_random_uuid()::text), 16))::bit(64)::bigint,
    -- The system identifier and the database's oid.
    home text,
    timeline text,
    -- The standbys that held every commit, by name; '*' if all of them did.
    synchronous_standbys text[] not null default '{}'
);
insert into {schema}.log default values;

-- One row for each start of a coordinator.
create table {schema}.incarnations (
    id bigint primary key,
    service text not null,
    retention interval not null,
    started_at timestamptz not null default clock_timestamp(),
    renewed_at timestamptz not null,
    expires_at timestamptz not null,
    renewals bigint not null,
    -- The owner has learned the outcome of, and has finished, every transaction below
    -- next_sequence that is not in open_sequences.
    next_sequence bigint not null,
    open_sequences bigint[] not null,
    -- It shut down with nothing prepared and no request on its way, so its row can go.
    is_retired boolean not null default false,
    -- The log may have lost commit rows of this incarnation, so a missing row proves nothing.
    is_suspect boolean not null default false
) with (fillfactor = 50);

-- The first row written for a transaction is its outcome. Abort rows are never deleted.
create table {schema}.decisions (
    incarnation bigint not null,
    sequence bigint not null,
    decided_at timestamptz not null default clock_timestamp(),
    is_commit boolean not null,
    -- False on an abort row that may be about a transaction that committed and was forgotten.
    is_certain boolean not null default true,
    -- A caller was told "unknown" and may come to ask, so only an operator forgets the row.
    is_kept boolean not null default false,
    -- Recovery has confirmed every branch.
    is_finished boolean not null default false,
    -- The prepared branches of a commit: [{resource, content, server, receipt}].
    branches jsonb not null default '[]',
    -- The resources whose branch recovery has confirmed, and what held up the others.
    confirmed text[],
    last_error text,
    constraint handfast_one_decision primary key (incarnation, sequence)
);

-- Branches that someone finished against the decision. Only an operator clears them.
create table {schema}.heuristics (
    incarnation bigint not null,
    sequence bigint not null,
    resource text not null,
    was_commit boolean not null,
    noticed_at timestamptz not null default clock_timestamp(),
    primary key (incarnation, sequence, resource)
);

-- What operators did. A row is written before the deed, and marked after it.
create table {schema}.audit (
    id bigint generated always as identity primary key,
    -- A transaction's id as `handfast list` prints it, or 'log'.
    subject text collate "C" not null,
    -- The names of the branches that were prepared then.
    branches text[] not null,
    action text not null,
    operator text not null,
    role text not null default session_user,
    reason text not null,
    acted_at timestamptz not null default clock_timestamp(),
    is_done boolean not null default false
);
create index on {schema}.audit (subject);

create function {schema}.is_acknowledged(owner {schema}.incarnations, sequence bigint)
returns boolean language sql immutable as $$
    select sequence < owner.next_sequence and sequence <> all (owner.open_sequences)
$$;

-- Makes this transaction's commit wait for the disk and for synchronous standbys.
create function {schema}.force_flush() returns text language sql as $$
    select case when current_setting('synchronous_commit') not in ('on', 'remote_apply')
        then set_config('synchronous_commit', 'on', true) end
$$;

-- The last-resource write. It is a plain insert, so that an abort row fails the whole branch.
-- It also fails unless the branch's transaction, whose setting is `marker`, is still open on the
-- server that started at `started_at`. Checking that here is far cheaper than in a query.
create procedure {schema}.record_commit(owner bigint, number bigint, prepared jsonb, marker text, started_at bigint)
language plpgsql as $$
declare
    ignored text := {schema}.force_flush();
begin
    if current_setting('handfast.branch', true) is distinct from marker then
        raise exception 'this is not the transaction that the branch began' using errcode = '25HF1';
    end if;
    if (extract(epoch from pg_postmaster_start_time()) * 1000)::bigint <> started_at then
        raise exception 'the server has restarted or been replaced' using errcode = '40HF2';
    end if;
    insert into {schema}.decisions (incarnation, sequence, is_commit, branches)
    values (owner, number, true, prepared);
end $$;

-- Group commit: `batch` is [[sequence, branches]]. It fails as a whole if someone else has decided
-- any of them, which is rare, and then the owner settles each.
create procedure {schema}.record_commits(owner bigint, batch jsonb)
language plpgsql as $$
declare
    ignored text := {schema}.force_flush();
begin
    insert into {schema}.decisions (incarnation, sequence, is_commit, branches)
    select owner, (entry ->> 0)::bigint, true, entry -> 1 from jsonb_array_elements(batch) as entry;
end $$;

create function {schema}.home_now() returns text language sql as $$
    select system_identifier || '/' || (select oid from pg_database where datname = current_database())
    from pg_control_system()
$$;

create function {schema}.timeline_now() returns text language sql as $$
    select left(pg_walfile_name(pg_current_wal_lsn()), 8)
$$;

-- Whether the log was restored, cloned or failed over since it was last seen, other than to a
-- synchronous standby. A server that was promoted while streaming has a receive position; a
-- restored one has none.
create function {schema}.has_moved(seen {schema}.log) returns boolean language sql as $$
    select coalesce(seen.home <> {schema}.home_now() or seen.timeline <> {schema}.timeline_now() and not (
        pg_last_wal_receive_lsn() is not null
        and seen.synchronous_standbys && array['*', current_setting('cluster_name')]
    ), false)
$$;

-- Notices that the log has moved: every incarnation that began before that becomes suspect.
create function {schema}.check_lineage() returns void language plpgsql as $$
declare
    seen {schema}.log;
    home_now text := {schema}.home_now();
    timeline_now text := {schema}.timeline_now();
    standbys_now text[] := '{}';
begin
    if current_setting('synchronous_standby_names') <> '' then
        -- An ordinary role cannot read sync_state, but a lone standby must be the synchronous one.
        select case when count(*) = 1 or bool_and(coalesce(sync_state = 'sync', false)) then '{*}'
            else array_agg(application_name order by application_name) filter (where sync_state = 'sync') end
        into standbys_now from pg_stat_replication where pid not in (
            select active_pid from pg_replication_slots
            where slot_type = 'logical' and active_pid is not null);
    end if;
    standbys_now := coalesce(standbys_now, '{}');

    select * into seen from {schema}.log;
    if (seen.home, seen.timeline, seen.synchronous_standbys) = (home_now, timeline_now, standbys_now) then
        return;
    end if;
    select * into seen from {schema}.log for update;
    if {schema}.has_moved(seen) then
        update {schema}.incarnations set is_suspect = true;
    end if;
    update {schema}.log set home = home_now, timeline = timeline_now, synchronous_standbys = standbys_now;
end $$;

-- Registers an incarnation or renews its lease. `confirmed` is the last renewal that the owner
-- saw succeed: if the log has no trace of it, the log has gone back in time.
create function {schema}.renew(
    log_id bigint, owner bigint, service_name text, retain interval, lease interval,
    renewal bigint, confirmed bigint, next_number bigint, open_numbers bigint[], retire boolean
) returns void language plpgsql as $$
declare
    was_rewound boolean;
begin
    if log_id <> (select id from {schema}.log) then
        raise exception 'this is not the log that the coordinator started with' using errcode = '3D000';
    end if;
    perform {schema}.force_flush(), {schema}.check_lineage();
    was_rewound := confirmed > coalesce((select renewals from {schema}.incarnations where id = owner), 0);
    insert into {schema}.incarnations as i
        (id, service, retention, renewed_at, expires_at, renewals, next_sequence, open_sequences, is_retired)
    values (owner, service_name, retain, clock_timestamp(), clock_timestamp() + lease, renewal,
        next_number, open_numbers, retire)
    on conflict (id) do update set renewed_at = excluded.renewed_at, expires_at = excluded.expires_at,
        renewals = renewal, next_sequence = next_number, open_sequences = open_numbers, is_retired = retire
    -- A request can arrive after a later one.
    where i.renewals < renewal;
    if was_rewound then
        update {schema}.incarnations set is_suspect = true;
    end if;
end $$;

-- Proposes an outcome, or with a null proposal only reads, and returns the row that won. A row
-- that exists is written again, so that the answer waits for synchronous standbys. Returns
-- nothing if there is no row and none may be written.
create function {schema}.settle(owner bigint, number bigint, propose_commit boolean, prepared jsonb)
returns setof {schema}.decisions language plpgsql as $$
declare
    winner {schema}.decisions;
begin
    perform {schema}.force_flush(), {schema}.check_lineage();
    if propose_commit or not propose_commit
        and exists (select from {schema}.incarnations where id = owner and not is_suspect)
    then
        -- This waits for an open last-resource transaction that holds the same key.
        insert into {schema}.decisions (incarnation, sequence, is_commit, is_certain, branches)
        values (owner, number, propose_commit, propose_commit, prepared)
        on conflict do nothing;
    end if;
    -- Only what the owner has acknowledged is ever forgotten.
    update {schema}.decisions
    set is_certain = is_certain or exists (
        select from {schema}.incarnations i where id = owner and not {schema}.is_acknowledged(i, number))
    where incarnation = owner and sequence = number
    returning * into winner;
    if found then
        return next winner;
    end if;
end $$;

-- Deletes up to `most` commit rows that nobody can need again, and returns how many. `scanned`
-- names each resource that has just answered a scan, as "resource server"; `listed` names the
-- transactions that those scans showed.
create function {schema}.forget(scanned text[], listed_owners bigint[], listed_numbers bigint[], most integer)
returns bigint language plpgsql as $$
declare
    forgotten bigint;
begin
    delete from {schema}.decisions where ctid = any (array(
        select d.ctid
        from {schema}.incarnations i join {schema}.decisions d on d.incarnation = i.id
        where d.is_commit and not d.is_kept and {schema}.is_acknowledged(i, d.sequence)
            and d.decided_at < now() - i.retention
            and not exists (select from jsonb_array_elements(d.branches) b
                where (b ->> 'resource') || ' ' || (b ->> 'server') <> all (scanned))
            and not exists (select from unnest(listed_owners, listed_numbers) l (owner, number)
                where (l.owner, l.number) = (d.incarnation, d.sequence))
            and not exists (select from {schema}.heuristics h
                where (h.incarnation, h.sequence) = (d.incarnation, d.sequence))
        limit most for update of d skip locked));
    get diagnostics forgotten = row_count;
    delete from {schema}.incarnations i
    where is_retired and expires_at < now() - retention
        and not exists (select from {schema}.decisions where incarnation = i.id);
    return forgotten;
end $$;
