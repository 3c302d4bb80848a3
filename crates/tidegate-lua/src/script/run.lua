-- Reads the keys, runs each item, and writes each changed key once.

-- A value that was written further in the future than this shows that the clock has stepped back.
local CLOCK_TOLERANCE = 60 * SECOND

local CHARGE, RESET, SETTLE, TEST = 99, 114, 115, 116 -- c, r, s, t
--#if credits
local CREDIT = 103 -- g
--#end
local LAST_OF_CALL, MORE_USES, ONE_CALL = 49, 48, 50 -- 1, 0, 2

-- Each key's value as it was read, which becomes its field in the reply.
-- `unpack` is a call that a lone key can do without.
local values = read_whole == 1 and call('MGET', keys[1])
  or read_whole > 1 and call('MGET', unpack(keys, 1, read_whole)) or {}
local verdicts, answered, summaries = '', 0, ''
--#if logs
summaries = {}
-- A log of up to 32 entries goes into the reply whole. Of a longer one, each item gets a summary.
local LONGEST_SHOWN_LOG, SUMMARIZED = 529, 'L'
-- The table of a log that is done with, which saves making the next one.
local spare_log
--#end

-- The state of the key in hand. `spent_at` is nil for a value that is not ours. `changed_by` is the
-- last ask that changed the state. The stored key lives at least to `expires_at`, if it exists.
-- `moved_from` is the stored end of a bucket whose charge will only move that end.
local in_hand, spent_at, first, second, blocked_until, changed_by, expires_at, moved_from
-- The states of other keys that later items will use.
local set_aside
local admitted, met_foreign, last_life, last_life_text = true, false, nil, nil

for position = position, #program, 7 do
  local op, key_high, key_low, ask_high, ask_low, place, use = byte(program, position, position + 6)
  local key, ask = key_high * 64 + key_low - TWO_ZEROS, asks[ask_high * 64 + ask_low - TWO_ZEROS]
  -- What is to be written, and the key's new life in milliseconds unless it keeps its expiry.
  local value, text, life, is_new, appends = values[key], nil, nil, nil, nil

  -- A charge on most keys only moves one number, as it did on an earlier key of the same ask. The ask
  -- keeps how that was written, for keys that one call alone uses.
  --#if windows buckets
  local is_alike = use == ONE_CALL and admitted and not met_foreign and value
  --#end
  --#if windows
  -- Windows that end together differ in their counts. These leave room whatever the time.
  if is_alike and ask.same_end then
    local current, previous = match(value, ask.same_end)
    current = current and current + ask.cost
    if current and (previous == '0' and current or current + previous) <= ask.capacity then
      text = format(ask.same_end_format, current) .. previous
    end
  end
  --#end
  --#if buckets
  -- Buckets that differ only in their ends move alike, unless one is empty, full or due a new expiry.
  local move = is_alike and ask.moves and ask.moves[sub(value, TIME_DIGITS + 1)]
  local empty_at = move and tonumber(sub(value, 1, TIME_DIGITS))
  if empty_at then
    local span, by, to_expiry = empty_at - ask.now, move.by, move.grid - empty_at % move.grid
    if span > 0 and span + by < ask.full_span and by < to_expiry and span + to_expiry > SECOND then
      text = format(move.format, empty_at + by)
    end
  end
  --#end

  if text then
    if op == TEST then text = nil else answered = answered + 1 end
  else
    local step, cost, now, is_log = ask.step, ask.cost, ask.now, ask.is_log

    -- Take up the item's key.
    if key ~= in_hand then
      if in_hand then
        set_aside = set_aside or {}
        set_aside[in_hand] = { spent_at, first, second, blocked_until, changed_by, expires_at, moved_from }
      end
      in_hand, changed_by, moved_from = key, false, false
      if set_aside and set_aside[key] then
        spent_at, first, second, blocked_until, changed_by, expires_at, moved_from = unpack(set_aside[key], 1, 7)
      else
        -- The value was written at `written_at` or later, and its key expires on a multiple of `grid`.
        local written_at, grid = 0, SECOND
        --#if logs
        if is_log then
          value, blocked_until, spent_at, first, second = read_log(keys[key], key > read_whole, value, spare_log)
          spare_log = nil
          -- Leases never move, since their holders know them by their times.
          if value and not ask.is_lease then written_at = spent_at - ask.window end
          values[key] = not value and '' or #value > LONGEST_SHOWN_LOG and SUMMARIZED or value
        end
        --#end
        --#if windows buckets
        if is_log then -- It has been read above.
        elseif not value then
          spent_at, first, second, blocked_until, values[key] = 0, 0, 0, 0, ''
        else
          local fourth -- The class [0-9] matches faster than %d.
          spent_at, first, second, fourth = match(value, '^([0-9]+) ([0-9]+) ([0-9]+) ?([0-9]*)$')
          if spent_at then
            spent_at, first = spent_at + 0.0, first == '0' and 0 or first + 0.0
            second = second == '0' and 0 or second + 0.0
            blocked_until = fourth == '' and 0 or fourth + 0.0
          end
          if not spent_at or spent_at > MAX_TIME or blocked_until > MAX_TIME or first >= 2^32 or second >= 2^32 then
            spent_at, value, values[key] = nil, false, ''
          --#if windows
          elseif step == window_step then
            written_at = spent_at - ask.window - ask.carry_over
          --#end
          --#if buckets
          elseif blocked_until > 0 and blocked_until * SECOND <= spent_at and ask.noted_format then -- A note.
            written_at, blocked_until, grid = blocked_until * SECOND, 0, expiry_grid(ask.window, second)
            moved_from = spent_at > now and second == ask.limit and first < second and spent_at
          elseif #fourth > TIME_DIGITS then -- A penalty with zeros in front; see `penalty_text`.
            written_at = spent_at - 2^(#fourth - TIME_DIGITS) * SECOND
          --#end
          end
        end
        --#end

        if value then
          expires_at = blocked_until > spent_at and blocked_until or spent_at
          expires_at = expires_at - expires_at % grid + grid
          -- After the server's clock has stepped back, the state moves back with it. Even a peek
          -- writes that, or a client that peeks until it has room would never see its wait shorten.
          if written_at - now > CLOCK_TOLERANCE and not ask.has_supplied_time then
            local shift = written_at - now
            moved_from = false
            if ask.carry_over then shift = shift - shift % ask.window end
            blocked_until, changed_by = math.max(0, blocked_until - shift), shift > 0 and ask
            if is_log then
              values[key], spent_at, first = SUMMARIZED, shift_log(first, shift)
            else
              spent_at = spent_at - shift
              values[key] = format('%d %d %d %d', spent_at, first, second, blocked_until)
            end
          end
        else
          expires_at = false
        end
      end
    end

    --#if windows
    -- Only a key whose period may start now needs its own edges.
    if ask.has_edges_by_item and spent_at and (spent_at <= now or first == 0) then
      local EDGES_LENGTH = 51
      local edges = string.sub(asks[ask_count + 2], answered * EDGES_LENGTH + 1, (answered + 1) * EDGES_LENGTH)
      ask.period_end = first_edge_after(edges, now)
    end
    --#end

    -- Run the item.
    local ok, new_spent_at, new_first, new_second = true, nil, nil, nil
    if op == RESET then
      if ask.carry_over == 0 and spent_at and spent_at > now then -- A mark stays, as in `Counter::reset`.
        local MOST_RESETS = 999
        ok = first > 0 or second == 0 or blocked_until > now
        first, second, blocked_until, changed_by = 0, second % MOST_RESETS + 1, 0, ask
      else
        ok = spent_at and (spent_at > now or blocked_until > now)
        call('DEL', keys[key])
        spent_at, first, second, blocked_until, changed_by, expires_at = 0, 0, 0, 0, false, false
        if is_log then first = select(4, read_log(keys[key])) end
      end
    elseif met_foreign or not spent_at then
      met_foreign, ok = true, false
    --#if credits
    elseif op == CREDIT then
      new_spent_at, new_first, new_second = credit(ask, spent_at, first, second)
    --#end
    elseif op == SETTLE then
      local change = cost - (ask.charged or 0)
      if ask.is_lease then -- The leases that were charged end, and `cost` new ones start.
        local _, left_spent_at, left = step(ask, -(ask.charged or 0), now, false, spent_at, first)
        if left_spent_at then spent_at, first, changed_by = left_spent_at, left, ask end
        change = cost
      end
      if change < 0 and blocked_until > now then -- As in `Record::refund_undoes_penalty`.
        local began = math.min(blocked_until - (ask.block_for or 0), now)
        local _, then_spent_at, then_first, then_second = step(ask, change, began, false, spent_at, first, second)
        local gave_back = then_spent_at and (then_spent_at ~= spent_at or then_first ~= first or then_second ~= second)
        if gave_back and step(ask, ask.charged, began, false, then_spent_at, then_first, then_second) then
          blocked_until, changed_by = 0, ask
        end
      end
      if change ~= 0 then
        new_spent_at, new_first, new_second = select(2, step(ask, change, now, 'always', spent_at, first, second))
      end
    elseif blocked_until > now then
      ok = false
    else
      ok, new_spent_at, new_first, new_second =
        step(ask, cost, now, op == CHARGE and admitted and cost > 0 and 'fitting', spent_at, first, second)
      -- A shadow rule sees only the requests that the real rules admit.
      if not ok and op == CHARGE and ask.block_for and (admitted or not ask.shadow) then
        blocked_until, changed_by = now + ask.block_for, ask
      end
    end
    if new_spent_at then spent_at, first, second, changed_by = new_spent_at, new_first, new_second, ask end

    if op == TEST then
      admitted = admitted and (ok or ask.shadow)
    else
      if not ok then verdicts = verdicts .. string.rep('y', answered - #verdicts) .. (met_foreign and 'x' or 'n') end
      answered = answered + 1
      --#if logs
      if is_log and values[key] == SUMMARIZED then
        summaries[#summaries + 1] = summarize_log(ask, spent_at, first, blocked_until)
      end
      --#end
      if place == LAST_OF_CALL then admitted, met_foreign = true, false end
    end

    -- After the key's last item, work out what to write.
    if use ~= MORE_USES and op ~= TEST then
      in_hand = nil
      if changed_by then
        local now, grid, last_needed = changed_by.now, SECOND, spent_at
        if blocked_until <= now then
          blocked_until = 0
        elseif blocked_until > spent_at then
          last_needed = blocked_until
        end
        if is_log then
          spare_log, text, appends = first, log_to_write(first, blocked_until)
        --#if buckets
        elseif changed_by.noted_format and blocked_until > 0 then
          text = format('%d %d %d %s', spent_at, first, second, penalty_text(blocked_until, spent_at - now))
        elseif changed_by.noted_format then
          grid = expiry_grid(ask.window, second)
          text = second == changed_by.limit and format(changed_by.noted_format, spent_at, first)
            or format('%d %d %d %s', spent_at, first, second, server_seconds)
        --#end
        elseif blocked_until > 0 then
          text = format('%d %d %d %d', spent_at, first, second, blocked_until)
        else
          -- Each %d costs as much as 30 steps of Lua.
          text = format(second == 0 and '%d %d 0' or '%d %d %d', spent_at, first, second)
        end

        -- Keys expire on a grid, so that most writes can leave the expiry alone, which is cheaper.
        local expiry = last_needed - last_needed % grid + grid
        if expiry ~= expires_at or expiry - now <= SECOND or changed_by.has_supplied_time then
          -- A supplied clock may stand still, so its keys last at least a real minute.
          local millis, least = (expiry - now + now % 1000) / 1000 + 2, changed_by.has_supplied_time and 60000 or 1
          if millis < least then millis = least end
          if millis ~= last_life then last_life, last_life_text = millis, format('%d', millis) end
          life, is_new = last_life_text, not expires_at
        end

        --#if windows buckets
        local is_example = is_alike and ok and op == CHARGE and #keys > ask_count
        --#end
        --#if windows
        if is_example and step == window_step and not life and not ask.same_end then
          ask.same_end, ask.same_end_format = format('^%d ([1-9][0-9]*) ([0-9]+)$', spent_at), format('%d %%d ', spent_at)
        end
        --#end
        --#if buckets
        if is_example and moved_from and not move then
          ask.moves = ask.moves or {}
          ask.moves[sub(value, TIME_DIGITS + 1)] =
            { by = spent_at - moved_from, grid = grid, format = '%d' .. match(text, ' .*') }
        end
        --#end
      end
    end
  end

  if not text then -- Nothing is written.
  elseif appends then
    call('APPEND', keys[key], text)
    if life then call('PEXPIRE', keys[key], life) end
  elseif not life then
    call('SET', keys[key], text, 'KEEPTTL')
  elseif not is_new then
    call('SET', keys[key], text, 'PX', life)
  elseif not call('SET', keys[key], text, 'PX', life, 'NX') then
    values[key] = 'x' -- MGET reads a value of another type as absent, and NX has left it be.
  end
end

--#if logs
summaries = table.concat(summaries, ',')
--#end
values = #keys == 1 and values[1] or table.concat(values, ',')
return server_seconds .. ' ' .. server_micros .. ';' .. verdicts .. ';' .. summaries .. ';' .. values
