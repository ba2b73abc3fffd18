-- The state of triggers. It lives beside the log. `trigger` is "service/name", and every key is
-- a SHA-256, so that text of any length fits an index.

-- Duplicate detection, and under "service/name#join" the activations that an Only one join has
-- seen. A row commits with the work that it stands for.
create table {schema}.history (
    trigger text not null,
    key bytea not null,
    expires_at timestamptz not null,
    primary key (trigger, key)
);
create index on {schema}.history (expires_at);

-- Enters keys, given in hex, and returns those that were new or had expired. It waits for a
-- transaction that is entering one of them, so every caller must give them in the same order.
create function {schema}.remember(scope text, keys text[], lifetime interval) returns setof text
language plpgsql set plan_cache_mode = force_generic_plan as $$
begin
    return query
    insert into {schema}.history as h select scope, decode(unnest(keys), 'hex'), clock_timestamp() + lifetime
    on conflict (trigger, key) do update set expires_at = excluded.expires_at
        where h.expires_at <= clock_timestamp()
    returning encode(key, 'hex');
end $$;

-- Enters keys for work that has been done already, which a repeat must therefore undo.
create procedure {schema}.remember_or_fail(scope text, keys text[], lifetime interval) language plpgsql as $$
begin
    if (select count(*) from {schema}.remember(scope, keys, lifetime)) < cardinality(keys) then
        raise exception 'the message has taken effect already, through another delivery';
    end if;
end $$;

-- Those of the keys that a committed transaction has entered.
create function {schema}.remembered(scope text, keys text[]) returns setof text
language plpgsql stable set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
    return query select given from unnest(keys) given
    where (select expires_at from {schema}.history where trigger = scope and key = decode(given, 'hex')) > now();
end $$;

-- One row for each All join that is waiting. Whoever touches the join first writes this row, which
-- puts messages that arrive at once in order at every isolation level.
create table {schema}.joins (
    id bigint generated always as identity primary key,
    trigger text not null,
    condition text not null,
    -- Null once a later message has found the join expired, and begun a new one.
    activation bytea,
    expires_at timestamptz not null,
    unique (trigger, condition, activation)
);
create index on {schema}.joins (trigger, expires_at);

create table {schema}.join_parts (
    join_id bigint not null references {schema}.joins on delete cascade,
    document_type text not null,
    arrived_at timestamptz not null default clock_timestamp(),
    -- Where it came from, and so where its dead letter goes.
    resource text not null,
    source text not null,
    -- Not hashed yet.
    history_key bytea,
    -- As in the built-in broker's messages.
    headers bytea not null,
    body bytea not null,
    primary key (join_id, document_type)
);

-- Adds a message to a join. It answers with one row of 'waiting' or 'repeated', or with a row of
-- 'complete' for each earlier part, and then the join is gone.
create function {schema}.arrive(
    the_trigger text, the_condition text, the_activation bytea, timeout interval, types text[],
    its_type text, its_resource text, its_source text, its_history_key bytea, its_headers bytea,
    its_body bytea
) returns table (outcome text, document_type text, resource text, source text, history_key bytea,
                 headers bytea, body bytea)
language plpgsql set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
declare
    the_join {schema}.joins;
    present text[];
begin
    loop
        insert into {schema}.joins as j (trigger, condition, activation, expires_at)
        values (the_trigger, the_condition, the_activation, clock_timestamp() + timeout)
        on conflict (trigger, condition, activation) do update set expires_at = j.expires_at
        returning * into the_join;
        select coalesce(array_agg(p.document_type), '{}') into present
        from {schema}.join_parts p where p.join_id = the_join.id;
        exit when present = '{}' or the_join.expires_at > clock_timestamp();
        update {schema}.joins set activation = null where id = the_join.id;
    end loop;

    if its_type = any (present) then
        outcome := 'repeated';
        return next;
    elsif types <@ (present || its_type) then
        return query
            select 'complete', p.document_type, p.resource, p.source, p.history_key, p.headers, p.body
            from {schema}.join_parts p where p.join_id = the_join.id order by p.arrived_at;
        delete from {schema}.joins where id = the_join.id;
    else
        insert into {schema}.join_parts
        values (the_join.id, its_type, clock_timestamp(), its_resource, its_source,
                its_history_key, its_headers, its_body);
        outcome := 'waiting';
        return next;
    end if;
end $$;

-- A row is written before a suspect message runs alone, and deleted when its handler returns. So
-- the rows that stay count the processes that died in that handler.
create table {schema}.lone_runs (
    trigger text not null,
    key bytea not null,
    run bigint not null,
    started_at timestamptz not null default clock_timestamp(),
    primary key (trigger, key, run)
);

-- Which replica runs a serial trigger. The turn lapses with the lease of its incarnation.
create table {schema}.serial_turns (
    trigger text primary key,
    instance bigint,
    -- The incarnations that held it, latest first. They may have left a message in doubt.
    incarnations bigint[] not null
);

-- Triggers that are not running, for operators. A row counts while its incarnation is alive.
create table {schema}.suspensions (
    instance bigint primary key,
    incarnation bigint not null,
    name text not null,
    reason text not null,
    since timestamptz not null default clock_timestamp()
);
