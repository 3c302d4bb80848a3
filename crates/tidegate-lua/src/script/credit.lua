--#if credits
-- Takes the ask's cost off what is in use, as `Record::credit` does. It returns a state only if it
-- has a new one.
local function credit(ask, spent_at, first, second)
  local amount, now = ask.cost, ask.now
  if amount == 0 or spent_at <= now or ask.is_lease then return end
  --#if logs
  if ask.is_log then
    local oldest = first_after(first, now)
    local stored, added = entries_from(first, first.dropped)
    local kept = math.max(oldest, first.count - amount) - first.dropped
    return replaced(first, sub(stored .. added, 1, kept * DIGITS), '')
  end
  --#end
  --#if buckets
  if ask.step == bucket_step then
    local just_charged = { window = ask.window, charged = amount, stamp = now }
    return select(2, bucket_step(just_charged, -amount, now, 'always', spent_at, first, second))
  end
  --#end
  --#if windows
  -- The largest count of a window that fades out at `ends` which weighs `less` less than `count`.
  local function lightened(count, less, ends)
    local left = math.min(ends - now, ask.window)
    local weight, part = muldiv(left, count, ask.window)
    if part > 0 then weight = weight + 1 end
    return weight > less and (muldiv(ask.window, weight - less, left)) or 0
  end
  local ends = spent_at - ask.carry_over
  if now >= ends then return spent_at, lightened(first, amount, spent_at), second end
  if amount > first and ask.carry_over > 0 then second = lightened(second, amount - first, ends) end
  return spent_at, math.max(0, first - amount), second
  --#end
end
--#end
