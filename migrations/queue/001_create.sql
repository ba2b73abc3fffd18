-- The built-in broker. The functions turn sequential scans off, because a queue's statistics are
-- always stale, and because under SERIALIZABLE such a scan would conflict with every sender. With
-- sorting off too, a query's order picks its index.

-- The queues that have had a consumer, and the durable subscriptions.
create table {schema}.sources (
    queue text collate "C" primary key,
    -- "topic:NAME" for a subscription, whose queue is "topic:NAME:SUBSCRIPTION".
    topic text collate "C"
);
create index on {schema}.sources (topic);

-- Most messages have one index entry, which serves both the claim and the lease.
create table {schema}.messages (
    id bigint generated always as identity,
    claimant bigint,
    -- The token of the claim that holds it. Or else 0 if it is ready, -1 if it is parked behind its
    -- group's head, and -2 if it is delayed until due_at.
    claim bigint not null,
    due_at timestamptz,
    expires_at timestamptz,
    deliveries integer not null default 0,
    -- Minus the priority, since a primary key only ascends.
    rank smallint not null,
    queue text collate "C" not null,
    group_key bytea,
    -- JSON in UTF-8, whatever the database's encoding.
    headers bytea not null,
    body bytea not null,
    primary key (queue, claim, rank, id)
) with (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
create index messages_delayed on {schema}.messages (queue, due_at) where due_at is not null;
-- A group's first entry is its head: the message in flight, or else the oldest.
create index messages_grouped on {schema}.messages (queue, group_key, (claim <= 0), id)
    where group_key is not null and due_at is null;

-- Groups whose head has gone. A branch only inserts here, which conflicts with nothing; the next
-- claim unparks the new head.
create table {schema}.vacated_groups (
    id bigint generated always as identity,
    queue text collate "C" not null,
    group_key bytea not null,
    primary key (queue, id)
) with (autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);

-- The leases of the processes that hold claims.
create table {schema}.claimants (
    id bigint primary key,
    expires_at timestamptz not null
) with (fillfactor = 50);

-- Claims on one queue take turns. They are short, and this keeps the groups' heads consistent.
create function {schema}.lock_queue(source text) returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtextextended('{schema}' || source, 0));
end $$;

-- Sends messages. `packed` has each one's headers and body, end to end, since long values are slow
-- to parse in an array. Binary values are base64, times are in milliseconds, and an array that is
-- short ends in nulls.
create procedure {schema}.send(
    destinations text[], priorities smallint[], group_keys text[], delays bigint[], expiries bigint[],
    starts integer[], header_sizes integer[], body_sizes integer[], packed text
) language plpgsql set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
declare
    bytes bytea := decode(packed, 'base64');
begin
    -- For a few messages, starting the general statement costs more than running it.
    if group_keys = '{}' and delays = '{}' and expiries = '{}' and strpos(destinations::text, 'topic:') = 0 then
        insert into {schema}.messages (queue, claim, rank, headers, body)
        select unnest(destinations), 0, -unnest(priorities), substr(bytes, unnest(starts) + 1, unnest(header_sizes)),
            substr(bytes, unnest(starts) + unnest(header_sizes) + 1, unnest(body_sizes));
        return;
    end if;
    insert into {schema}.messages (queue, claim, rank, group_key, due_at, expires_at, headers, body)
    select target.queue, case when m.delay is null then 0 else -2 end, -m.priority, decode(m.group_key, 'base64'),
        clock_timestamp() + m.delay * interval '1 ms', to_timestamp(m.expiry / 1000.0),
        substr(bytes, m.start + 1, m.header_size), substr(bytes, m.start + m.header_size + 1, m.body_size)
    -- In a select list, unnest streams. A lateral join can only loop over it, so the order is kept.
    from (
        select unnest(destinations), unnest(priorities), unnest(group_keys), unnest(delays),
            unnest(expiries), unnest(starts), unnest(header_sizes), unnest(body_sizes)
    ) m (destination, priority, group_key, delay, expiry, start, header_size, body_size),
    lateral (
        select m.destination where m.destination not like 'topic:%'
        union all
        select queue from {schema}.sources where m.destination like 'topic:%' and topic = m.destination collate "C"
    ) target (queue);
end $$;

-- Consumes claimed messages, or fails if a claim has been lost. Rows are found by position, since
-- under SERIALIZABLE a look-up in an index would conflict with inserts into the same page.
create procedure {schema}.acknowledge(positions tid[], claims bigint[], may_head_groups boolean)
language plpgsql set enable_seqscan = off set enable_indexscan = off set enable_bitmapscan = off
set jit = off set plan_cache_mode = force_generic_plan as $$
declare
    consumed bigint;
begin
    if may_head_groups then
        insert into {schema}.vacated_groups (queue, group_key)
        select queue, group_key from {schema}.messages where ctid = any (positions) and group_key is not null;
    end if;
    delete from {schema}.messages where ctid = any (positions) and claim = any (claims);
    get diagnostics consumed = row_count;
    if consumed < cardinality(positions) then
        raise exception 'a message is no longer held by this consumer' using errcode = '40HF1';
    end if;
end $$;

-- Returns the id of a group's head, and makes sure that it is not parked.
create function {schema}.unpark_head(source text, key bytea) returns bigint language plpgsql as $$
declare
    head record;
begin
    select ctid, id, claim into head from {schema}.messages
    where queue = source and group_key = key and due_at is null order by claim <= 0, id limit 1;
    if head.claim = -1 then
        update {schema}.messages set claim = 0 where ctid = head.ctid;
    end if;
    return head.id;
end $$;

-- Claims and counts up to `most` messages. Returns the seconds after which another call could
-- find more without any message being sent, or null.
create function {schema}.claim(source text, owner bigint, token bigint, most integer, most_bytes bigint, is_exclusive boolean)
returns double precision language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set jit = off set plan_cache_mode = force_generic_plan as $$
declare
    -- Bounds the parking, expiring and promoting that one call does.
    chore_limit constant integer := 2000;
    chores integer := 0;
    candidate record;
    chosen tid[];
    is_plain boolean;
    next_due timestamptz;
    -- A crash of the server may undo a claim. Its acknowledgement then fails, and nothing is lost.
    ignored text := set_config('synchronous_commit', 'off', true);
begin
    perform {schema}.lock_queue(source);
    if is_exclusive and exists (select from {schema}.messages where queue = source and claim > 0) then
        return null;
    end if;

    select due_at into next_due from {schema}.messages where queue = source and due_at is not null
    order by due_at limit 1;
    if next_due <= now() then
        update {schema}.messages set due_at = null, claim = 0 where ctid = any (array(
            select ctid from {schema}.messages where queue = source and due_at <= now()
            order by due_at limit chore_limit));
    end if;
    for candidate in delete from {schema}.vacated_groups where queue = source returning group_key loop
        perform {schema}.unpark_head(source, candidate.group_key);
    end loop;

    -- Usually the first messages can be taken as they are.
    select array_agg(ctid), bool_and(group_key is null and (expires_at > now()) is not false)
        and sum(octet_length(headers) + octet_length(body)) <= most_bytes
    into chosen, is_plain from (
        select ctid, group_key, expires_at, headers, body from {schema}.messages
        where queue = source and claim = 0 order by rank, id limit most) first;
    if is_plain is not false then
        update {schema}.messages set claimant = owner, claim = token, deliveries = deliveries + 1
        where ctid = any (chosen);
        return extract(epoch from next_due - clock_timestamp());
    end if;

    chosen := '{}';
    for candidate in
        select ctid, id, group_key, expires_at, octet_length(headers) + octet_length(body) as size
        from {schema}.messages where queue = source and claim = 0 order by rank, id
    loop
        if candidate.expires_at <= now() then
            chores := chores + 1;
            delete from {schema}.messages where ctid = candidate.ctid;
            insert into {schema}.vacated_groups (queue, group_key)
            select source, candidate.group_key where candidate.group_key is not null;
        elsif candidate.group_key is not null and {schema}.unpark_head(source, candidate.group_key) <> candidate.id then
            -- So a long group is passed over once, and not by every claim.
            chores := chores + 1;
            update {schema}.messages set claim = -1 where ctid = candidate.ctid;
        else
            chosen := chosen || candidate.ctid;
            most_bytes := most_bytes - candidate.size;
            -- A message that commits late could otherwise become a second head in this loop.
            if candidate.group_key is not null then
                update {schema}.messages set claimant = owner, claim = token, deliveries = deliveries + 1
                where ctid = candidate.ctid;
            end if;
        end if;
        exit when cardinality(chosen) >= most or most_bytes <= 0 or chores >= chore_limit;
    end loop;
    update {schema}.messages set claimant = owner, claim = token, deliveries = deliveries + 1
    where ctid = any (chosen) and group_key is null;

    return case when chores > 0 then 0 else extract(epoch from next_due - clock_timestamp()) end;
end $$;

-- Reads what a claim took. It runs after the claim's commit, so that a client which stops reading
-- holds no lock.
create function {schema}.claimed(source text, token bigint)
returns table (id bigint, "position" text, deliveries integer, headers bytea, body bytea)
language plpgsql stable set enable_seqscan = off set enable_bitmapscan = off set jit = off
set plan_cache_mode = force_generic_plan as $$
begin
    return query select m.id, m.ctid::text, m.deliveries, m.headers, m.body from {schema}.messages m
    where m.queue = source and m.claim = token order by m.rank, m.id;
end $$;

-- Renews a process's lease, and returns to their queues the messages that it no longer holds and
-- those of dead processes. A row that is locked belongs to a branch that may yet commit, and is
-- left for a later call. Returns the queues that got messages back.
create function {schema}.renew_claims(
    owner bigint, lease interval, next_token bigint, pending_tokens bigint[],
    held_ids bigint[], held_tokens bigint[], uncounted_ids bigint[], uncounted_tokens bigint[]
) returns setof text language plpgsql set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
    ignored text := set_config('synchronous_commit', 'off', true);
begin
    insert into {schema}.claimants values (owner, clock_timestamp() + lease)
    on conflict (id) do update set expires_at = excluded.expires_at;
    delete from {schema}.claimants where id = any (array(
        select id from {schema}.claimants where expires_at < now() for update skip locked));
    return query
    with returned as (
        update {schema}.messages set claimant = null, claim = 0, deliveries = deliveries
            - ((id, claim) in (select * from unnest(uncounted_ids, uncounted_tokens)))::integer
        where ctid = any (array(
            select ctid from {schema}.messages
            where queue = any (array(select queue from {schema}.sources)) and claim > 0 and case
                when claimant = owner then claim < next_token and claim <> all (pending_tokens)
                    and (id, claim) not in (select * from unnest(held_ids, held_tokens))
                else claimant not in (select id from {schema}.claimants where expires_at >= now()) end
            for update skip locked))
        returning queue
    )
    select distinct queue::text collate "default" from returned;
end $$;

-- The messages of a queue that are not delayed.
create function {schema}.undelayed(source text) returns setof {schema}.messages language sql stable as $$
    select * from {schema}.messages where queue = source and claim > -2
    union all select * from {schema}.messages where queue = source and claim = -2 and due_at <= now()
$$;
