/* A matrix in a few bits a number. Each row and each column has a scale. */
typedef struct {
    const uint8_t *codes, *row_scales;
    const float *column_scales;
    int rows, columns, bits;
} Matrix;

/* Kernels that each read a few channels. Each of those is a row of `taps`. */
typedef struct {
    const Matrix *taps;
    const uint16_t *channels, *ends, *dilations, *strides;
    const float *biases, *thresholds;
    int dilation_count, kernels;
    float floor, ramp;
} Bank;

/* Squared distances to some means, under a covariance of a few directions and an even rest. */
typedef struct {
    const Matrix *means, *pulls, *axes;
    const float *offsets, *precisions, *factors;
    float rest;
} Shared;

/* Squared distances along directions in which each mean has a precision of its own. */
typedef struct {
    const Matrix *basis, *means, *precisions;
} Separate;

/* A child is a node of the same tree, or if negative, the leaf -1 - child. */
typedef struct {
    const Matrix *leaves;
    const uint32_t *first_nodes, *first_leaves;
    const uint16_t *features;
    const float *thresholds;
    const int16_t *children;
    int count;
} Trees;

static float larger(float first, float second) { return first > second ? first : second; }

static float smaller(float first, float second) { return first < second ? first : second; }

static void fill(float *values, int count, float value)
{
    for (int i = 0; i < count; i++) values[i] = value;
}

static void add_scaled(const float *values, float *sums, int count, float weight)
{
    for (int i = 0; i < count; i++) sums[i] += weight * values[i];
}

static float code_at(const Matrix *matrix, int row, int column)
{
    uint32_t bit = ((uint32_t)row * matrix->columns + column) * matrix->bits;
    const uint8_t *bytes = matrix->codes + bit / 8;
    uint32_t word = bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16;
    int32_t half = (int32_t)1 << (matrix->bits - 1);
    return (float)((int32_t)(word >> bit % 8 & (uint32_t)(2 * half - 1)) - half);
}

/* A row's scale is a float cut to 6 bits of its exponent and 2 of its mantissa. */
static float row_scale(const Matrix *matrix, int row)
{
    union { uint32_t bits; float value; } scale;
    scale.bits = ((uint32_t)matrix->row_scales[row] + 256) << 21;
    return scale.value;
}

static float entry(const Matrix *matrix, int row, int column)
{
    return code_at(matrix, row, column) * row_scale(matrix, row) * matrix->column_scales[column];
}

static void multiply(const float *in, float *out, const Matrix *matrix)
{
    fill(out, matrix->columns, 0);
    for (int row = 0; row < matrix->rows; row++) {
        float scaled = in[row] * row_scale(matrix, row);
        for (int column = 0; column < matrix->columns; column++)
            out[column] += scaled * code_at(matrix, row, column);
    }
    for (int column = 0; column < matrix->columns; column++)
        out[column] *= matrix->column_scales[column];
}

static void add(const float *in, float *out, int width, const float *bias)
{
    for (int i = 0; i < width; i++) out[i] = in[i] + bias[i];
}

/* Copies an input, with NAN for each code that means missing. Returns whether any value is left. */
static int load(const float *in, float *out, int steps, int channels, const float *codes, int count)
{
    int has_value = 0;
    for (long i = 0; in && i < (long)steps * channels; i++) {
        out[i] = in[i];
        for (int code = 0; code < count; code++)
            if (in[i] == codes[code * channels + i % channels]) out[i] = NAN;
        has_value |= !isnan(out[i]);
    }
    return has_value;
}

static void interpolate_gaps(float *values, int steps, int channels)
{
    for (int channel = 0; channel < channels; channel++) {
        float *signal = values + channel;
        long last = -1;
        for (long step = 0; step < steps; step++) {
            float value = signal[step * channels];
            if (isnan(value)) continue;
            float before = last < 0 ? value : signal[last * channels];
            for (long gap = last + 1; gap < step; gap++)
                signal[gap * channels] = before + (value - before) * (gap - last) / (step - last);
            last = step;
        }
        for (long gap = last + 1; last >= 0 && gap < steps; gap++)
            signal[gap * channels] = signal[last * channels];
    }
}

static void standardise(const float *in, float *out, int steps, int channels, const float *means,
                        const float *deviations)
{
    for (long i = 0; i < (long)steps * channels; i++)
        out[i] = (in[i] - means[i % channels]) / deviations[i % channels];
}

/* Puts `gap` in place of what is missing, or beyond its channel's limit. */
static void bound(const float *in, float *out, int steps, int channels, const float *limits,
                  float gap)
{
    for (long i = 0; i < (long)steps * channels; i++)
        out[i] = fabsf(in[i]) <= limits[i % channels] ? in[i] : gap;
}

/* The score of the channel that is furthest out of its range. Zero if none is out. */
static float range_score(const float *values, int steps, int channels, const float *reach)
{
    float score = 0;
    for (int channel = 0; channel < channels; channel++) {
        float squares = 0;
        for (long step = 0; step < steps; step++) {
            float size = values[step * channels + channel] / reach[channel];
            squares += size * size;
        }
        if (squares > steps) score = larger(score, squares / steps);
    }
    return score;
}

/* The signal goes on in mirror images at both ends. */
static long mirrored(long step, long steps)
{
    if (step >= 0 && step < steps) return step;
    step = (step % (2 * steps) + 2 * steps) % (2 * steps);
    return step < steps ? step : 2 * steps - 1 - step;
}

/* One kernel's responses. A channel past the last stands for the differences of one. */
static void convolve(const float *signal, int steps, int channels, const Bank *bank, int kernel,
                     long start, int count, float *responses, float *padded)
{
    int dilation = bank->dilations[kernel / bank->kernels];
    int stride = bank->strides[kernel / bank->kernels];
    long length = (long)(count - 1) * stride + (long)(bank->taps->columns - 1) * dilation + 1;
    fill(responses, count, 0);
    for (int row = bank->ends[kernel]; row < bank->ends[kernel + 1]; row++) {
        const float *values = signal + bank->channels[row] % channels;
        int of_differences = bank->channels[row] >= channels;
        for (long i = 0; i < length; i++) {
            long step = mirrored(start + i, steps);
            padded[i] = values[step * channels];
            if (of_differences) padded[i] -= values[(step ? step - 1 : 0) * channels];
        }
        for (int tap = 0; tap < bank->taps->columns; tap++) {
            const float weight = entry(bank->taps, row, tap), *value = padded + tap * dilation;
            for (int i = 0; i < count; i++) responses[i] += weight * value[(long)i * stride];
        }
    }
}

/* Takes the responses' mean out of them. Writes it, their mean ReLU, and their deviation. */
static void summarise(float *responses, int count, float bias, float summary[3])
{
    float sum = 0, active = 0, squares = 0;
    for (int i = 0; i < count; i++) {
        sum += responses[i];
        active += larger(responses[i] + bias, 0);
    }
    summary[0] = sum / count;
    for (int i = 0; i < count; i++) {
        responses[i] -= summary[0];
        squares += responses[i] * responses[i];
    }
    summary[1] = active / count;
    summary[2] = sqrtf(squares / count);
}

static void narrow_features(const float *signal, float *out, int steps, int channels,
                            const Bank *bank, float *responses, float *padded)
{
    int taps = bank->taps->columns, kernels = bank->kernels;
    for (int kernel = 0; kernel < bank->dilation_count * kernels; kernel++) {
        int count = steps - bank->dilations[kernel / kernels] * (taps - 1);
        float summary[3], *pools = out + kernel / kernels * 2 * kernels + kernel % kernels;
        if (count <= taps) count = taps + 1;
        convolve(signal, steps, channels, bank, kernel, 0, count, responses, padded);
        summarise(responses, count, bank->biases[kernel], summary);
        pools[0] = summary[1];
        pools[kernels] = logf(summary[2] + bank->floor);
    }
}

static void wide_features(const float *signal, float *out, int steps, int channels,
                          const Bank *bank, float *responses, float *padded, float *cosines)
{
    int kernels = bank->kernels;
    for (int kernel = 0; kernel < bank->dilation_count * kernels; kernel++) {
        int level = kernel / kernels, stride = bank->strides[level];
        int count = (steps + stride - 1) / stride;
        long reach = (long)bank->dilations[level] * (bank->taps->columns / 2);
        for (int i = 0; kernel % kernels == 0 && i < count; i++)
            cosines[i] = cosf(3.14159265f * (i * stride + 0.5f) / steps);
        float summary[3], sums[5] = {0}, highest = -INFINITY;
        convolve(signal, steps, channels, bank, kernel, -reach, count, responses, padded);
        summarise(responses, count, bank->biases[kernel], summary);

        float deviation = summary[2] + bank->floor;
        const float *thresholds = bank->thresholds + level * 2 * kernels + kernel % kernels;
        float bars[3] = {(bank->floor / 10 - summary[0]) / deviation,
                         (thresholds[0] - summary[0]) / deviation, thresholds[kernels]};
        for (int i = 0; i < count; i++) {
            float z = responses[i] / deviation;
            highest = larger(highest, z);
            for (int bar = 0; bar < 3; bar++)
                sums[bar] += smaller(larger(z - bars[bar], 0), bank->ramp);
            sums[3] += larger(z, 0) * cosines[i];
            sums[4] += larger(z, 0) * (2 * cosines[i] * cosines[i] - 1);
        }
        float *pools = out + level * 8 * kernels + kernel % kernels;
        pools[0] = summary[1];
        pools[kernels] = logf(deviation);
        pools[2 * kernels] = highest;
        for (int i = 0; i < 5; i++)
            pools[(3 + i) * kernels] = sums[i] / count / (i < 3 ? bank->ramp : 1);
    }
}

static float bounded_exp(float value) { return expf(smaller(value, 5)); }

static void pointwise(const float *in, float *out, int width, int first, float (*function)(float))
{
    for (int i = 0; i < width; i++) out[i] = i < first ? in[i] : function(in[i]);
}

static void clip(float *values, int count, float largest)
{
    for (int i = 0; i < count; i++) values[i] = smaller(larger(values[i], -largest), largest);
}

static void straight_terms(const float *in, float *out, int width, float squash)
{
    for (int i = 0; i < width; i++) out[i] = isnan(in[i]) ? 0 : squash * asinhf(in[i] / squash);
}

static void gap_terms(const float *in, float *out, const uint16_t *columns, int count)
{
    for (int i = 0; i < count; i++) out[i] = isnan(in[columns[i]]) ? 1 : 0;
}

/* Each hinge is a knot, a slope and an offset. */
static void hinge_terms(const float *straight, float *out, const uint16_t *columns, int count,
                        const float *hinges, int knots)
{
    for (int i = 0; i < count * knots; i++) {
        const float value = straight[columns[i / knots]], *hinge = hinges + i % knots * 3;
        out[i] = larger(value - hinge[0], 0) - hinge[1] * value - hinge[2];
    }
}

/* The largest of the values that are `chosen`, or of all. */
static float highest_of(const float *values, int count, const uint8_t *chosen)
{
    float highest = -INFINITY;
    for (int i = 0; i < count; i++)
        if (!chosen || chosen[i]) highest = larger(highest, values[i]);
    return highest;
}

static float log_sum_exp(const float *values, int count, const uint8_t *chosen)
{
    float highest = highest_of(values, count, chosen), sum = 0;
    for (int i = 0; i < count; i++)
        if (!chosen || chosen[i]) sum += expf(values[i] - highest);
    return highest + logf(sum);
}

static void to_probabilities(const float *in, float *out, int count, int multi_label)
{
    float total = log_sum_exp(in, count, 0);
    for (int i = 0; i < count; i++)
        out[i] = multi_label ? 1 / (1 + expf(-in[i])) : expf(in[i] - total);
}

static void to_logits(const float *in, float *out, int count, float floor, int multi_label)
{
    for (int i = 0; i < count; i++)
        out[i] = logf((in[i] + floor) / (multi_label ? 1 - in[i] + floor : 1));
}

static void rescale(const float *in, float *out, const Matrix *centre, const Matrix *scale)
{
    for (int i = 0; i < centre->rows; i++)
        out[i] = (in[i] - entry(centre, i, 0)) * entry(scale, i, 0);
}

static void add_separate(const float *point, float *distances, const Separate *form, float *along)
{
    multiply(point, along, form->basis);
    for (int mean = 0; mean < form->means->columns; mean++)
        for (int i = 0; i < form->means->rows; i++) {
            float gap = along[i] - entry(form->means, i, mean);
            distances[mean] += entry(form->precisions, i, mean) * gap * gap;
        }
}

/* The distances' differences are linear in the point. Only the least needs the covariance. */
static void shared_distances(const float *point, float *distances, const Shared *form, float *gaps,
                             float *along)
{
    int count = form->pulls->columns, nearest = 0;
    multiply(point, distances, form->pulls);
    add(distances, distances, count, form->offsets);
    for (int mean = 0; mean < count; mean++)
        if (distances[mean] < distances[nearest]) nearest = mean;

    float least = -distances[nearest];
    for (int i = 0; i < form->means->rows; i++) gaps[i] = point[i] - entry(form->means, i, nearest);
    multiply(gaps, along, form->axes);
    for (int axis = 0; axis < form->axes->columns; axis++)
        least += form->precisions[axis] * along[axis] * along[axis];
    for (int i = 0; i < form->means->rows; i++) {
        for (int axis = 0; axis < form->axes->columns; axis++)
            gaps[i] -= along[axis] * entry(form->axes, i, axis);
        least += form->rest * gaps[i] * gaps[i];
    }
    for (int mean = 0; mean < count; mean++)
        distances[mean] = form->factors[mean] * (distances[mean] + least);
}

/* From squared distances to the log densities of Student's t. */
static void student(float *values, int count, float degrees, float exponent)
{
    for (int i = 0; i < count; i++) values[i] = -exponent * logf(degrees + larger(values[i], 0));
}

/* Sets each known class against a base. The others get zero. */
static void against(float *scores, int count, const uint8_t *known, float base)
{
    for (int i = 0; i < count; i++) scores[i] = known[i] ? scores[i] - base : 0;
}

static float mean_of(const float *values, int count, const uint8_t *chosen)
{
    float sum = 0, total = 0;
    for (int i = 0; i < count; i++) {
        sum += chosen[i] ? values[i] : 0;
        total += chosen[i];
    }
    return sum / larger(total, 1);
}

/* The scores of having each label, less those of lacking it, which follow them. */
static void against_lacking(float *scores, int labels, const uint8_t *known)
{
    for (int i = 0; i < labels; i++)
        scores[i] = known[i] && known[labels + i] ? scores[i] - scores[labels + i] : 0;
}

/* A class without a limit has zero. The distances to known faults follow those to the classes. */
static float distance_score(const float *distances, const float *limits, int classes, int faults)
{
    float score = INFINITY, nearest = INFINITY;
    for (int i = 0; i < classes; i++) {
        if (limits[i] == 0) continue;
        score = smaller(score, distances[i] / limits[i]);
        nearest = smaller(nearest, distances[i]);
    }
    for (int i = 0; i < faults; i++) score = larger(score, nearest / distances[classes + i]);
    return score;
}

static void tree_votes(const float *in, float *out, const Trees *trees)
{
    fill(out, trees->leaves->columns, 0);
    for (int tree = 0; tree < trees->count; tree++) {
        int child = trees->first_nodes[tree] == trees->first_nodes[tree + 1] ? -1 : 0;
        while (child >= 0) {
            uint32_t node = trees->first_nodes[tree] + child;
            int goes_right = in[trees->features[node]] > trees->thresholds[node];
            child = trees->children[2 * node + goes_right];
        }
        int leaf = (int)trees->first_leaves[tree] - 1 - child;
        for (int i = 0; i < trees->leaves->columns; i++)
            out[i] += entry(trees->leaves, leaf, i) / trees->count;
    }
}

/* Adds what moves only the classes that the site has seen. They may keep their joint share. */
static void move_seen(float *logits, float *moves, int count, const uint8_t *seen, int keeps_share)
{
    add(moves, moves, count, logits);
    float excess = 0;
    if (keeps_share) excess = log_sum_exp(moves, count, seen) - log_sum_exp(logits, count, seen);
    for (int i = 0; i < count; i++)
        if (seen[i]) logits[i] = moves[i] - excess;
}

static void scale_by(float *values, int count, float factor)
{
    for (int i = 0; i < count; i++) values[i] *= factor;
}

/* The likeliest class; or with several labels, whether each is given. */
static void vote(const float *logits, float *votes, int count, int multi_label)
{
    int best = 0;
    for (int i = 0; i < count; i++) {
        if (multi_label) votes[i] = logits[i] > 0;
        if (logits[i] > logits[best]) best = i;
    }
    if (!multi_label) votes[0] = (float)best;
}
